"""Serves the few cupy calls of DeepSpeed's 1-bit compression with numpy, so that it runs on CPU ranks."""

import importlib.machinery
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch


class _Array(numpy.ndarray):
    """An array that shares its memory with torch, which the collectives rely on."""

    def toDlpack(self) -> Any:
        return self.__dlpack__()


def _from_capsule(capsule: Any) -> Any:
    return torch.from_dlpack(capsule).numpy().view(_Array)


def install() -> None:
    """Call it inside a CPU rank. It lasts as long as that process."""
    if getattr(sys.modules.get("cupy"), "ndarray", None) is _Array:
        return
    cupy = ModuleType("cupy")
    vars(cupy).update(
        __spec__=importlib.machinery.ModuleSpec("cupy", None),
        ndarray=_Array,
        fromDlpack=_from_capsule,
        from_dlpack=_from_capsule,
        zeros=lambda shape, dtype: numpy.zeros(shape, dtype).view(_Array),
        packbits=lambda bits: numpy.packbits(bits).view(_Array),
        unpackbits=lambda packed: numpy.unpackbits(packed).view(_Array),
        split=numpy.split,
        cuda=SimpleNamespace(
            Device=lambda index: SimpleNamespace(use=lambda: None),
            get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
        ),
    )
    sys.modules["cupy"] = cupy
    _let_gloo_gather_scalars()


def _let_gloo_gather_scalars() -> None:
    """NCCL gathers a 0-d tensor into tensors of one element. gloo wants equal shapes."""
    original = torch.distributed.all_gather

    def all_gather(tensor_list: list[torch.Tensor], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(tensor_list, tensor.reshape(tensor_list[0].shape), *args, **kwargs)

    torch.distributed.all_gather = all_gather
