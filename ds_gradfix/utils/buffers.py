"""Keeps a copy of the model's buffers, so that a skipped step leaves no trace in them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .lazy import torch
from .tensors import as_floats
from .types import Module, Tensor

MOST_BYTES = 2**24


class _ModuleCopy(NamedTuple):
    module: Module
    copies: dict[str, Tensor]  # The keys are the buffers' names.

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each buffer with its copy. A forward may assign a new tensor, so they are looked up each time."""
        for name, copy in self.copies.items():
            buffer = getattr(self.module, name, None)
            if buffer is not None and is_writable(buffer) and _layout_of(buffer) == _layout_of(copy):
                yield buffer, copy


def is_writable(tensor: Tensor) -> bool:
    """Returns whether each element has memory of its own. A script may free a tensor's storage for a while."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return False
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return False
    is_expanded = any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape))
    is_allocated = tensor.untyped_storage().nbytes() >= tensor.numel() * tensor.element_size()
    return is_allocated and not (is_expanded or tensor.is_inference())


def _layout_of(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


def _persistent_buffers(module: Module) -> dict[str, Tensor]:
    """Returns the module's buffers that its state dict holds, or none if none of them can become NaN."""
    own = {
        name: buffer
        for name, buffer in module.named_buffers(recurse=False)
        if name not in getattr(module, "_non_persistent_buffers_set", ()) and is_writable(buffer)
    }
    return own if any(map(_can_be_nan, own.values())) else {}


def _can_be_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


def _bytes_in(buffers: dict[str, Tensor]) -> int:
    return sum(each.numel() * each.element_size() for each in buffers.values())


class BufferCopies:
    """Holds copies of up to MOST_BYTES. It takes all of a module's buffers or none, and small modules first."""

    def __init__(self) -> None:
        self._modules: list[_ModuleCopy] = []
        self.has_seen_forward = False  # This refers to the current step.

    def take(self, model: Module) -> None:
        self._modules, room = [], MOST_BYTES
        found = [(module, buffers) for module in model.modules() if (buffers := _persistent_buffers(module))]
        for module, buffers in sorted(found, key=lambda each: _bytes_in(each[1])):
            if (room := room - _bytes_in(buffers)) >= 0:
                self._modules.append(
                    _ModuleCopy(module, {name: each.detach().clone() for name, each in buffers.items()})
                )

    def renew(self) -> None:
        """Updates the copies with one call for each dtype and device, and without a host sync."""
        by_kind: dict[object, list[tuple[Tensor, Tensor]]] = {}
        for buffer, copy in (pair for each in self._modules for pair in each.pairs()):
            by_kind.setdefault((copy.dtype, copy.device), []).append((copy, buffer.detach()))
        for pairs in by_kind.values():
            torch._foreach_copy_([copy for copy, _ in pairs], [buffer for _, buffer in pairs])

    def put_back(self, only_if_spoiled: bool) -> bool:
        """Returns whether it has restored any. A module is spoiled by a new NaN, and not by an inf, which masks use."""
        chosen = self._modules
        if only_if_spoiled:
            flags = as_floats([sum(_has_new_nan(*pair) for pair in each.pairs()) for each in chosen])
            chosen = [each for each, flag in zip(chosen, flags) if flag]
        for buffer, copy in (pair for each in chosen for pair in each.pairs()):
            buffer.data.copy_(copy)
        return bool(chosen)


def _has_new_nan(buffer: Tensor, copy: Tensor) -> Tensor | bool:
    return _can_be_nan(copy) and (buffer.detach().isnan() & ~copy.isnan()).any()
