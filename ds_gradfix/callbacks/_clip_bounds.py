"""Measures a step's gradient against a script's clipping by value, by another norm, or of only some parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..compat.hooks.loop_calls import ScriptClip
from ..compat.optimizers.adapter import OptimizerAdapter
from ..step import Gradient
from ..utils.lazy import torch
from ..utils.tensors import as_floats, chunks


class Bound(NamedTuple):
    limit: float
    order: float  # This is the norm's. Clipping by value bounds the largest element, as an infinite order does.
    params: frozenset[int]  # These are ids.


Share = tuple[float, float, float]  # It holds a bound's limit and order, and that norm of one rank's part.


def bound_of(clip: ScriptClip, adapter: OptimizerAdapter) -> Bound:
    masters = clip.masters
    behind = [piece.param for piece in adapter.master_slices if id(piece.master) in masters] if masters else []
    params = adapter.parameters() if clip.covers_all else [*clip.params, *behind]
    return Bound(clip.limit, clip.order, frozenset(map(id, params)))


def _joined(norms: Sequence[float], order: float) -> float:
    return max(norms, default=0.0) if order == math.inf else sum(each**order for each in norms) ** (1 / order)


def own_shares(bounds: Sequence[Bound], gradients: Sequence[Gradient], factor: float) -> list[Share]:
    values = {id(each.param): each.values for each in gradients if each.values.numel()}
    parts = [[part for key in bound.params if key in values for part in chunks(values[key])] for bound in bounds]
    sizes = [torch.linalg.vector_norm(it.float(), bound.order) for bound, own in zip(bounds, parts) for it in own]
    read = iter(as_floats(sizes))
    return [
        (it.limit, it.order, factor * _joined([next(read) for _ in own], it.order)) for it, own in zip(bounds, parts)
    ]


def sizes_of(by_rank: Sequence[Sequence[Share]], are_disjoint: bool) -> Iterator[tuple[str, float, float]]:
    """Yields each bound in words, its limit, and a size that the gradient has at least. All ranks must ask alike."""
    if len({tuple(share[:2] for share in shares) for shares in by_rank}) == 1:
        for shares in zip(*by_rank):
            (limit, order, _), norms = shares[0], [norm for *_, norm in shares]
            what = "the largest element of the gradient" if order == math.inf else f"a {order:g}-norm of gradients"
            yield what, limit, _joined(norms, order if are_disjoint else math.inf)
