"""A step's losses, and which rank's micro-batch they point to."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from ..compat.hooks.calls import Backward
from ..messages import name_ranks
from ..utils.tensors import as_floats

_KEPT = 4096  # a script may call backward without ever stepping
_OUTSTANDING = 1.5  # times the others' median

ByRank = Mapping[int, Sequence[float]]


class Losses:
    """They stay on the device, and a healthy step never reads them."""

    def __init__(self) -> None:
        self._kept: deque[Any] = deque(maxlen=_KEPT)

    def keep(self, backward: Backward) -> None:
        loss = backward.loss
        if hasattr(loss, "detach") and loss.numel() == 1:
            self._kept.append(loss.detach().clone())  # A replayed CUDA graph writes each loss to the same place.

    def read(self) -> list[float]:
        return as_floats(list(self._kept))

    def clear(self) -> None:
        self._kept.clear()


def _place(ranks: Sequence[int], index: int, count: int) -> str:
    return name_ranks(ranks) + (f", in micro-batch {index + 1} of {count}" if count > 1 else "")


def name_bad_micro_batches(losses: ByRank) -> str:
    """The ranks whose loss is not finite, by the first such micro-batch of each. Empty if there is none."""
    ranks: dict[tuple[int, int], list[int]] = {}
    for rank, own in sorted(losses.items()):
        if (first := next((index for index, loss in enumerate(own) if not math.isfinite(loss)), None)) is not None:
            ranks.setdefault((first, len(own)), []).append(rank)
    places = [_place(ranks[key], *key) for key in sorted(ranks)]
    return ", and on ".join([*places[:2], *["others"] * (len(places) > 2)])


def name_outstanding_loss(losses: ByRank) -> str:
    """A sentence, or nothing if no loss stands out."""
    sizes = sorted((abs(loss), rank, index) for rank, own in losses.items() for index, loss in enumerate(own))
    if len(sizes) < 2:
        return ""
    (size, rank, index), usual = sizes[-1], statistics.median(size for size, _, _ in sizes[:-1])
    if not size > _OUTSTANDING * usual:
        return ""
    return f"The loss is {size:.3g} on {_place([rank], index, len(losses[rank]))}, and about {usual:.3g} elsewhere."
