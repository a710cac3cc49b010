"""DeepSpeed's compiled ops for CPU ranks: the real Adam kernels, and a stand-in for the NVMe transport alone."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from maintenance.releases import cache_folder


@functools.cache
def build_kernel(builder_name: str) -> None:
    """Compiles an op once for each release. Call it before the ranks start, or their time limit would count it."""
    import deepspeed

    builder = getattr(importlib.import_module("deepspeed.ops.op_builder"), builder_name)
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"  # for ninja
    os.environ["TORCH_EXTENSIONS_DIR"] = str(
        cache_folder() / "kernels" / f"{deepspeed.__version__}-{torch.__version__}"
    )
    kernels = builder().load(verbose=False)
    builder.load = lambda *args, **kwargs: kernels


class _Files:
    """Reads and writes at once, where libaio would queue. DeepSpeed's own swappers run on top of it."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._done = 0

    def async_pwrite(self, buffer: torch.Tensor, path: str, offset: int = 0) -> int:
        buffer.detach().view(torch.uint8).numpy().tofile(path)
        self._done += 1
        return 0

    def async_pread(self, buffer: torch.Tensor, path: str, offset: int = 0) -> int:
        with open(path, "rb") as file:
            file.readinto(buffer.detach().view(torch.uint8).numpy())
        self._done += 1
        return 0

    def wait(self) -> int:
        done, self._done = self._done, 0
        return done

    def new_cpu_locked_tensor(self, size: int, like: torch.Tensor) -> torch.Tensor:
        return _pinned(like.new_empty(size))

    def free_cpu_locked_tensor(self, tensor: torch.Tensor) -> None:
        pass

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return hasattr(tensor.untyped_storage(), "for_transfers")


def _pinned(tensor: Any, *args: object, **kwargs: object) -> Any:
    tensor.untyped_storage().for_transfers = True
    return tensor


def use_files_for_nvme() -> None:
    """Replaces libaio for the rest of this process."""
    from deepspeed.accelerator import get_accelerator

    builder = SimpleNamespace(load=lambda **kwargs: SimpleNamespace(aio_handle=_Files))
    for name in ("partitioned_optimizer", "pipelined_optimizer", "partitioned_param"):
        vars(importlib.import_module(f"deepspeed.runtime.swap_tensor.{name}_swapper"))["AsyncIOBuilder"] = lambda: (
            builder
        )
    # Otherwise a small model would stay in memory.
    vars(importlib.import_module("deepspeed.runtime.swap_tensor.optimizer_utils"))["MIN_AIO_BYTES"] = 0
    vars(get_accelerator()).update(pin_memory=_pinned, is_pinned=_Files().is_pinned)
