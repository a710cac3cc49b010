"""Carries the model's weights over to the master weights, where something other than a step has changed them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ...utils.rounding import is_close, rounding_tolerance, side_by_side, typical_size, unrounded
from ...utils.tensors import differs_once_rounded, read_numbers
from ...utils.types import Tensor
from ..hooks.call import positional_names
from .adapter import MasterSlice, OptimizerAdapter

# These hold ids, since torch cannot swap a tensor that has a weak reference.
_weights_set: set[int] = set()
_gradients_set: set[int] = set()


def noting_writes(
    adapters: Callable[[], Iterable[OptimizerAdapter]], original: Callable[..., None], dispatch: Callable[..., None]
) -> Callable[..., None]:
    """Wraps a setter of master weights, optimizer state or gradients. ZeRO-3's are the optimizer's methods."""
    noted = _gradients_set if "grad" in original.__name__ else _weights_set

    def set_and_note(owner: Any, /, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(positional_names(original)[1:], args)), **kwargs}
        key = id(given.get("param", owner))
        for adapter in adapters() if noted is _gradients_set else ():
            if adapter.step.before_gradient_write and key in map(id, adapter.parameters()):
                adapter.step.note_gradient_write()
        dispatch(owner, *args, **kwargs)
        if given.get("optim_state_key") is None:
            noted.add(key)

    return set_and_note


def set_by_script(adapter: OptimizerAdapter, gradients: bool = False, forget: bool = False) -> set[Tensor]:
    """Returns the parameters whose master weights, or else whose gradients, the script has written to."""
    noted = _gradients_set if gradients else _weights_set
    found = {param for param in adapter.parameters() if id(param) in noted} if noted else set()
    if forget:
        noted.difference_update(map(id, found))
    return found


def follow_weights(adapter: OptimizerAdapter) -> bool:
    """Copies the elements that differ from their rounded master weight, and returns whether there were any.

    The other elements keep their low bits. No collective is needed, since each rank updates from its own copy.
    """
    pieces = (each for each in adapter.master_slices if not adapter.is_on_disk(each))
    changed = [_follow(adapter, piece, adapter.weight_of(piece), is_edit=False) for piece in filter(_is_copy, pieces)]
    return any(changed)


def follow_edits(adapter: OptimizerAdapter, pieces: Iterable[MasterSlice], gathered: Mapping[Tensor, Tensor]) -> bool:
    """Like follow_weights(), but ignores the error that adding something and taking it off again leaves, as SAM does.

    `gathered` is what gathered_weights() has returned before the step. The pieces' master weights must be in memory.
    """
    found = []
    for piece in filter(_is_copy, pieces):
        whole = gathered.get(piece.param)
        weight = adapter.weight_of(piece) if whole is None else piece.cut_from(whole)
        if weight is not None:
            found.append((piece, weight))
    differs = read_numbers([differs_once_rounded(piece.of(piece.master), weight) for piece, weight in found])
    edited = [piece for (piece, it), flag in zip(found, differs) if flag and _follow(adapter, piece, it, is_edit=True)]
    for piece in edited:
        # A skipped step drops the gathered copy, and does not write the master weights back.
        if piece.param in gathered and (own := adapter.weight_of(piece)) is not None:
            own.detach().copy_(piece.of(piece.master).view_as(own))
    return bool(edited)


def _is_copy(piece: MasterSlice) -> bool:
    return piece.master is not piece.param and piece.length > 0


def _follow(adapter: OptimizerAdapter, piece: MasterSlice, weight: Tensor | None, is_edit: bool) -> bool:
    own = adapter.weight_of(piece)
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
