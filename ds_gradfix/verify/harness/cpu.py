"""Lets every supported release run on today's torch, and on the CPU as on a GPU. It applies to stock runs too."""

import contextlib
import functools
import gc
import importlib
import importlib.util
import os
import socket
import sys
import types
from collections.abc import Callable
from typing import Any

from ...runtime.process_hooks import ProcessHooks
from ...runtime.replacements import Replacements
from ...runtime.status import installed_release
from ...settings import Settings
from ...utils.shadow import shadowed
from ...utils.types import Tensor
from ...versions import within

_INTEL_MODULES = ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch")
# Stock runs get these repairs too, since the defects of CPU ranks would hide or mimic those that a GPU has.
_CPU_PATCHES = ("gloo-gather", "cpu-reduction", "cpu-flat-buffer", "cpu-checkpointing")
_cpu_repairs = Replacements()


@functools.cache
def prepare_cpu() -> None:
    """Imports DeepSpeed for gloo ranks on the CPU. Call it before anything else imports torch or DeepSpeed."""
    os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    os.environ.setdefault("LOCAL_SIZE", "1")  # Without it, counting the devices runs numactl.
    if "lo" in dict(socket.if_nameindex()).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    import torch
    import torch._dynamo  # Otherwise the first optimizer of every forked rank would import it.

    torch.set_num_threads(1)
    release = installed_release() or ""
    prepare_torch()
    _import_deepspeed(release)
    _widen_accelerator(release)
    _mend_cpu_paths(release)
    with contextlib.suppress(ImportError):  # Newer releases import this with their first engine, which is slow.
        importlib.import_module("deepspeed.runtime.zero.muon.original_muon")
    gc.collect()
    gc.freeze()  # DeepSpeed collects garbage often while it builds an engine.


def prepare_torch() -> None:
    """Lets old releases run on a new torch, which is all that a GPU rank needs. Call it before importing DeepSpeed."""
    os.environ.setdefault("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # Old releases pickle their loss scaler.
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
    if within(release, "<0.15"):  # ZeRO-3 on a single rank waits for the current stream.
        type(accelerator).current_stream = lambda *args: types.SimpleNamespace(synchronize=lambda: None)
    if within(release, "==0.14.2"):  # FP16_Optimizer uses current_device(), here the rank's number, as a device.
        accelerator.current_device = lambda: "cpu"
    # As on a GPU, this must take a bare number too.
    type(accelerator).FloatTensor = property(lambda self: functools.partial(torch.tensor, dtype=torch.float32))
    # These ops take 45 s to compile. The module needs import_module, as the attribute deepspeed.comm.torch is torch.
    vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
    vars(importlib.import_module("deepspeed.comm.ccl"))["build_ccl_op"] = lambda: None


def without_cpu_repairs() -> contextlib.AbstractContextManager[None]:
    """Lets a scenario meet the defects of CPU ranks as a user does."""
    return shadowed(_cpu_repairs, live=False)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _mend_cpu_paths(release: str) -> None:
    """Works around bugs that only CPU tensors meet, and that would hide or mimic the real defects."""
    import torch
    from deepspeed.runtime import engine

    hooks = ProcessHooks()
    for patch in hooks.follow(Settings()):
        for hook in patch.process_hooks if patch.name in _CPU_PATCHES else ():
            hooks.install(patch.name, hook, _cpu_repairs)

    if within(release, "<0.13.2"):  # This matches type names that CPU tensors lack.
        _wrap(engine, "split_half_float_double_sparse", _split_for_old_engine)

    # gloo fills the output on a thread of its own, where older torch has autograd on.
    def gather_detached(original: Callable[..., Any], output_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(output_tensor.detach(), *args, **kwargs)

    if within(torch.__version__, "<2.6"):
        _wrap(torch.distributed, "all_gather_into_tensor", gather_detached)


def _split_for_old_engine(original: Callable[..., Any], tensors: list[Any]) -> Any:
    import torch

    plain = list(filter(torch.is_tensor, tensors))
    dtypes = sorted({each.dtype for each in plain}, key=str)
    dense = [(dtype, [each for each in plain if each.dtype == dtype]) for dtype in dtypes]
    sparse = [(each.type(), [each]) for each in tensors if not torch.is_tensor(each)]  # DeepSpeed's own SparseTensor
    return (sparse, dense) if isinstance(original([]), tuple) else sparse + dense
