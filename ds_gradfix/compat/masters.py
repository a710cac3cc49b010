"""Carries the model's weights over to the master weights, where something other than a step has changed them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from .adapter import OptimizerAdapter
from .lazy import torch
from .rounding import USUAL_WEIGHT, slack_of, unrounded

_CHUNK = 2**20  # elements


def follow_weights(adapter: OptimizerAdapter, edited: Collection[Any] | None = None) -> bool:
    """Only elements that differ from their rounded master, which keeps the others' low bits. Returns whether any did.

    With `edited`, only in these parameters, and not where the difference is what adding something and taking it off
    again leaves, as in SAM. No collective is needed, since each rank updates from its own copy of the weights.
    """
    changed = False
    for piece in adapter.master_slices:
        if piece.master is piece.param or not piece.length or adapter.is_on_disk(piece):
            continue
        if edited is None or piece.param in edited:
            weight = adapter.weight_of(piece) if edited is None else adapter.edited_weight(piece)
            if weight is not None:
                master = piece.of(piece.master)
                if edited is not None:  # GatheredParameters writes a rounded copy back to the partition
                    weight = unrounded(weight, master, adapter.gathered_dtype(piece.param))
                changed |= _follow(master, weight.detach(), but_for_rounding=edited is not None)
    return changed


def _follow(master: Any, weight: Any, but_for_rounding: bool) -> bool:
    def pairs() -> Iterator[tuple[Any, Any]]:
        if not (master.is_contiguous() and weight.is_contiguous()):
            return iter([(master, weight.reshape(master.shape).to(master.device))])
        parts = zip(master.view(-1).split(_CHUNK), weight.view(-1).split(_CHUNK))
        return ((ours, theirs.to(ours.device)) for ours, theirs in parts)

    slack = slack_of(weight) * but_for_rounding

    def differs(ours: Any, theirs: Any) -> bool:
        return not torch.allclose(theirs, ours.to(theirs.dtype), slack, slack * USUAL_WEIGHT, equal_nan=True)

    if not any(differs(*pair) for pair in pairs()):
        return False
    for ours, theirs in pairs():
        ours.copy_(ours.where(ours.to(theirs.dtype) == theirs, theirs.to(ours.dtype)))
    return True
