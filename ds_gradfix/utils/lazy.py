"""Imports torch and DeepSpeed on first use, so that planning works without them."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(sys.modules.get(self._name) or importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import torch as torch

    from . import comm

    dist = comm
else:
    torch, dist = _LazyModule("torch"), _LazyModule("deepspeed.comm")
groups: Any = _LazyModule("deepspeed.utils.groups")


def accelerator() -> Any:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator()


def compile_check() -> Callable[[], bool]:
    """Returns torch's is_compiling. Traced code must fetch it beforehand, as the compiler cannot follow an import."""
    public = getattr(getattr(torch, "compiler", None), "is_compiling", None)  # It exists from torch 2.3.
    return public or getattr(torch._utils, "is_compiling", bool)
