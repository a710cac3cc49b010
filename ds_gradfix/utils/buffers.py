"""A copy of the model's buffers, from which a skipped step's traces in them are undone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from .lazy import torch
from .tensors import as_floats

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

MOST_BYTES = 2**24


class _Copied(NamedTuple):
    module: Module
    copies: dict[str, Tensor]  # by the buffer's name

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each buffer with its copy. A forward may assign a new tensor, so they are looked up each time."""
        for name, copy in self.copies.items():
            buffer: Any = getattr(self.module, name, None)
            if is_writable(buffer) and _kind_of(buffer) == _kind_of(copy):
                yield buffer, copy


def is_writable(tensor: Any) -> bool:
    """Whether each element has memory of its own. A script may also free a tensor's storage for a while."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return False
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return False
    is_expanded = any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape))
    is_held = tensor.untyped_storage().nbytes() >= tensor.numel() * tensor.element_size()
    return is_held and not (is_expanded or tensor.is_inference())


def _kind_of(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


def _saved_buffers(module: Module) -> dict[str, Tensor]:
    """Those of its state dict, if a float is among them."""
    own = {
        name: buffer
        for name, buffer in module.named_buffers(recurse=False)
        if name not in getattr(module, "_non_persistent_buffers_set", ()) and is_writable(buffer)
    }
    return own if any(map(_can_be_nan, own.values())) else {}


def _can_be_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


def _size_of(buffers: dict[str, Tensor]) -> int:
    return sum(each.numel() * each.element_size() for each in buffers.values())


class BufferCopies:
    """Of whole modules, the smallest first, up to MOST_BYTES."""

    def __init__(self) -> None:
        self._modules: list[_Copied] = []
        self.has_seen_forward = False  # of this step

    def take(self, model: Module) -> None:
        self._modules, room = [], MOST_BYTES
        found = [(module, buffers) for module in model.modules() if (buffers := _saved_buffers(module))]
        for module, buffers in sorted(found, key=lambda each: _size_of(each[1])):
            if (room := room - _size_of(buffers)) >= 0:
                self._modules.append(_Copied(module, {name: each.detach().clone() for name, each in buffers.items()}))

    def renew(self) -> None:
        """One call for each dtype, and no wait for the device."""
        by_kind: dict[object, list[tuple[Tensor, Tensor]]] = {}
        for buffer, copy in (pair for each in self._modules for pair in each.pairs()):
            by_kind.setdefault((copy.dtype, copy.device), []).append((copy, buffer.detach()))
        for pairs in by_kind.values():
            torch._foreach_copy_(*map(list, zip(*pairs)))

    def put_back(self, only_if_spoiled: bool) -> None:
        """A module is spoiled if it has a NaN where it had none. An inf may be a mask."""
        chosen = self._modules
        if only_if_spoiled:
            flags = as_floats([sum(_is_spoiled(*pair) for pair in each.pairs()) for each in chosen])
            chosen = [each for each, flag in zip(chosen, flags) if flag]
        for buffer, copy in (pair for each in chosen for pair in each.pairs()):
            buffer.data.copy_(copy)


def _is_spoiled(buffer: Tensor, copy: Tensor) -> Tensor | bool:
    return _can_be_nan(copy) and (buffer.detach().isnan() & ~copy.isnan()).any()
