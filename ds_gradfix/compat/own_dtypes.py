"""Finds the tensors that a model holds in a dtype of their own, whatever the dtype of its weights."""

from __future__ import annotations

import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ..utils.lazy import torch
from ..utils.types import Dtype, Module, Tensor

Slot = tuple[Module, str]  # This is a tensor's module, and its name there. A cast replaces the buffers themselves.


def buffers(model: Module) -> Iterator[Slot]:
    return ((module, name) for module in model.modules() for name, _ in module.named_buffers(recurse=False))


def rope_frequencies(model: Module) -> Iterator[Slot]:
    """transformers computes these in fp32 and never loads them, so its models are served with them in fp32."""
    for module, name in buffers(model):
        is_computed = name.endswith("inv_freq") and name in module._non_persistent_buffers_set
        if is_computed and type(module).__module__.startswith("transformers.models."):
            yield module, name


def computes_rope_frequencies(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    is_of_a_model = module.startswith("transformers.models.") and "inv_freq" in frame.f_code.co_varnames
    return is_of_a_model or module == "transformers.modeling_rope_utils"


def listed_buffers(model: Module, dtype: Dtype) -> Iterator[Slot]:
    """Yields the buffers that this module's own lists keep in fp32, in a model whose weights have `dtype`.

    An entry that also covers weights does not count. DeepSpeed casts those, and their buffers must match them.
    """
    strict, for_fp16 = (
        vars(model).get(name) or getattr(type(model), name, None) or ()
        for name in ("_keep_in_fp32_modules_strict", "_keep_in_fp32_modules")
    )
    for entry in {torch.bfloat16: [*strict], torch.float16: [*strict, *for_fp16]}.get(dtype, ()):
        covers = re.compile(".*".join(map(re.escape, entry.split("*")))).search
        paths = [path for path, buffer in model.named_buffers() if buffer.is_floating_point() and covers(path)]
        if paths and not any(covers(path) for path, _ in model.named_parameters()):
            for path in paths:
                owner, _, name = path.rpartition(".")
                yield model.get_submodule(owner), name


def is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def stored_in_fp8(engine: Any, model: Module) -> Iterator[Slot]:
    """A weight that trains needs the cast. So does ZeRO-3, whose collectives do not take fp8 on every backend."""
    for module in model.modules() if engine.zero_optimization_stage() < 3 else ():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if is_fp8(tensor) and not tensor.requires_grad:
                yield module, name


def in_fp32(slots: Iterator[Slot]) -> dict[Slot, Tensor]:
    return {slot: buffer.data for slot in slots if (buffer := getattr(*slot)).dtype == torch.float32}


def widen(slot: Slot, exact: Tensor | None) -> bool:
    """Makes the buffer fp32, with the values from before the cast if they are given. Returns whether it was not."""
    cast = getattr(*slot)
    if cast.dtype != torch.float32:
        setattr(*slot, cast.float() if exact is None else exact.to(cast.device))
    return bool(cast.dtype != torch.float32)
