"""Lets every supported release run on today's torch, and on the CPU as on a GPU. Stock and patched get it alike."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import importlib.util
import os
import socket
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from ...runtime.status import installed_release
from ...versions import within

_INTEL_MODULES = ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch")


@functools.cache
def prepare_cpu() -> None:
    """Imports DeepSpeed for gloo ranks on the CPU. Call it before anything else imports torch or DeepSpeed."""
    os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    os.environ.setdefault("LOCAL_SIZE", "1")  # or counting devices runs numactl
    if "lo" in dict(socket.if_nameindex()).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    import torch
    import torch._dynamo  # an optimizer imports it on first use, which would happen in every forked rank

    torch.set_num_threads(1)
    release = installed_release() or ""
    prepare_torch()
    _import_deepspeed(release)
    _widen_accelerator(release)
    _mend_cpu_paths(release)
    with contextlib.suppress(ImportError):  # newer releases load this, and torch's compiler, with their first engine
        importlib.import_module("deepspeed.runtime.zero.muon.original_muon")
    gc.collect()
    gc.freeze()  # DeepSpeed collects often while it builds an engine


def prepare_torch() -> None:
    """All that a rank on a GPU gets. Call it before DeepSpeed is imported."""
    os.environ.setdefault("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # old releases pickle their loss scaler
    if within(installed_release() or "", "<0.15"):
        _supply_removed_names()


def _import_deepspeed(release: str) -> None:
    stand_ins = []
    if within(release, "<=0.14.0"):
        stand_ins = [name for name in _INTEL_MODULES if importlib.util.find_spec(name) is None]
    sys.modules.update({name: types.ModuleType(name) for name in stand_ins})
    try:
        import deepspeed  # noqa: F401
    finally:
        for name in stand_ins:
            del sys.modules[name]


def _supply_removed_names() -> None:
    import logging

    import numpy
    from torch.distributed.elastic.agent.server import api
    from torch.distributed.elastic.utils.distributed import get_socket_with_port

    vars(api).setdefault("log", logging.getLogger(api.__name__))
    vars(api).setdefault("_get_socket_with_port", get_socket_with_port)
    vars(numpy).setdefault("BUFSIZE", 8192)


def _widen_accelerator(release: str) -> None:
    import torch
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    accelerator._communication_backend_name = "gloo"
    accelerator.is_fp16_supported = lambda: True
    accelerator.supported_dtypes = lambda: [torch.float32, torch.float16, torch.bfloat16]
    if within(release, "<0.15"):  # ZeRO-3 on a single rank waits for it
        type(accelerator).current_stream = lambda *args: types.SimpleNamespace(synchronize=lambda: None)
    if within(release, "==0.14.2"):  # FP16_Optimizer takes the rank, as text, for a device
        accelerator.current_device = lambda: "cpu"
    # As on a GPU, this must take a bare number too.
    type(accelerator).FloatTensor = property(lambda self: functools.partial(torch.tensor, dtype=torch.float32))
    # The attribute deepspeed.comm.torch is torch itself. The op takes 45 s to compile.
    vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
    vars(importlib.import_module("deepspeed.comm.ccl"))["build_ccl_op"] = lambda: None


def _by_dtype(tensors: Iterable[Any]) -> dict[Any, list[Any]]:
    found: dict[Any, list[Any]] = {}
    for tensor in tensors:
        found.setdefault(tensor.dtype, []).append(tensor)
    return dict(sorted(found.items(), key=lambda item: str(item[0])))


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _mend_cpu_paths(release: str) -> None:
    """Faults that only CPU tensors meet, and that would hide or mimic the real defects."""
    import torch
    from deepspeed.runtime import engine
    from deepspeed.runtime.zero import partition_parameters, stage_1_and_2

    # These match type names that CPU tensors lack, and so reduce nothing.
    stage_1_and_2.split_half_float_double = lambda tensors: list(_by_dtype(tensors).values())
    if within(release, "<0.13.2"):
        _wrap(engine, "split_half_float_double_sparse", _split_for_old_engine)

    if within(release, "<0.20"):  # it asks for a stream that it does not use, of an accelerator that has none
        checkpointing = importlib.import_module("deepspeed.runtime.activation_checkpointing.checkpointing")
        with_stream = _WithStream(checkpointing.get_accelerator())
        vars(checkpointing)["get_accelerator"] = lambda: with_stream

    # Moving the flat buffer to the device would detach it.
    def detached(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs).detach()

    _wrap(stage_1_and_2.DeepSpeedZeroOptimizer, "flatten_dense_tensors_aligned", detached)

    # The coalesced gather waits only for its last request, which is enough on a stream but not on gloo.
    def one_by_one(original: Callable[..., Any], self: Any, params: list[Any], *args: Any, **kwargs: Any) -> None:
        for param in params:
            original(self, [param], *args, **kwargs)

    _wrap(partition_parameters.Init, "_allgather_params_coalesced", one_by_one)

    # gloo fills the output on a thread of its own, where older torch has autograd on.
    def gather_detached(original: Callable[..., Any], output_tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return original(output_tensor.detach(), *args, **kwargs)

    if within(torch.__version__, "<2.6"):
        _wrap(torch.distributed, "all_gather_into_tensor", gather_detached)


class _WithStream:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator, self.Stream = accelerator, lambda **options: None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


def _split_for_old_engine(original: Callable[..., Any], tensors: list[Any]) -> Any:
    import torch

    dense = list(_by_dtype(filter(torch.is_tensor, tensors)).items())
    sparse = [(each.type(), [each]) for each in tensors if not torch.is_tensor(each)]  # DeepSpeed's own SparseTensor
    return (sparse, dense) if isinstance(original([]), tuple) else sparse + dense
