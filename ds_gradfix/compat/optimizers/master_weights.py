"""Carries the model's weights over to the master weights, where something other than a step has changed them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

from ...utils.rounding import is_close, rounding_tolerance, side_by_side, typical_size, unrounded
from ...utils.types import Tensor
from ..hooks.call import positional_names
from .adapter import MasterSlice, OptimizerAdapter

_set_by_script: set[int] = set()  # It holds ids, since torch cannot swap a tensor that has a weak reference.


def noting_writes(original: Callable[..., None], dispatch: object) -> Callable[..., None]:
    """Wraps a setter of master weights or optimizer state. ZeRO-3's are the optimizer's, the other is a parameter's."""

    def set_and_note(owner: Any, /, *args: Any, **kwargs: Any) -> None:
        original(owner, *args, **kwargs)
        given = {**dict(zip(positional_names(original)[1:], args)), **kwargs}
        if given.get("optim_state_key") is None:
            _set_by_script.add(id(given.get("param", owner)))

    return set_and_note


def set_by_script(adapter: OptimizerAdapter, forget: bool = False) -> set[Tensor]:
    """Returns the parameters whose master weights the script has written to."""
    found = {param for param in adapter.parameters() if id(param) in _set_by_script} if _set_by_script else set()
    if forget:
        _set_by_script.difference_update(map(id, found))
    return found


def follow_weights(adapter: OptimizerAdapter, edited: Collection[Tensor] | None = None) -> bool:
    """Copies the elements that differ from their rounded master weight, and returns whether there were any.

    The other elements keep their low bits. With `edited`, it looks only at those parameters, and ignores the error that
    adding something and taking it off again leaves, as SAM does. No collective is needed, since each rank updates from
    its own copy of the weights.
    """
    changed = False
    for piece in adapter.master_slices:
        if piece.master is piece.param or not piece.length or adapter.is_on_disk(piece):
            continue
        if edited is None or piece.param in edited:
            changed |= _follow(adapter, piece, is_edit=edited is not None)
    return changed


def _follow(adapter: OptimizerAdapter, piece: MasterSlice, is_edit: bool) -> bool:
    own = adapter.weight_of(piece)
    weight = adapter.edited_weight(piece) if is_edit else own
    if weight is None:
        return False
    dtype, slack = (adapter.gathered_dtype(piece.param), rounding_tolerance(weight)) if is_edit else (weight.dtype, 0.0)
    # A gather rounds the rank's own part, and GatheredParameters can write that rounding back to it.
    sources = [] if own is None or dtype == weight.dtype else [own]

    def pairs() -> Iterator[tuple[Tensor, Tensor]]:
        for ours, theirs, *parts in side_by_side(piece.of(piece.master), weight, *sources):
            for source in (*parts, ours):
                theirs = unrounded(theirs, source, dtype)
            yield ours, theirs

    size = typical_size(piece.of(piece.master)) if is_edit else 0.0
    if all(is_close(theirs, ours, slack, size).all() for ours, theirs in pairs()):
        return False
    for ours, theirs in pairs():
        ours.copy_(ours.where(ours.to(theirs.dtype) == theirs, theirs.to(ours.dtype)))
    return True
