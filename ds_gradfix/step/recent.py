"""The recent gradient norms, against which a spike is measured."""

from __future__ import annotations

import bisect
import math
from collections import deque
from collections.abc import Iterable

from .step import SkipReason

WINDOW, FEWEST = 100, 20
_QUANTILE = 0.9  # The median would not do, as most steps of GRPO may have next to no gradient.
_EXTREME = 20  # A spike is more than this multiple of the typical norm.
# This keeps a run quiet whose norms rise from nearly 0.
_BEYOND_LIMIT = 5  # It is also more than this multiple of the clip limit, or of 1 if there is none.
_RISE_SPIKES, _RISE_STEPS = 5, 20  # So many spikes in so few steps are a lasting rise.


def spike_size(norm: float | None, typical: float | None, clip_limit: float, reason: SkipReason | None = None) -> float:
    """Returns the norm as a multiple of the typical one if the step is a spike, and else 0."""
    if norm is None or typical is None or not math.isfinite(norm):
        return 0.0
    is_spike = reason == "spike" or norm > max(_EXTREME * typical, _BEYOND_LIMIT * (clip_limit or 1))
    return norm / typical if is_spike else 0.0


class RecentNorms:
    """A window of the latest norms that were neither 0 nor spikes. `typical` is None until there are enough."""

    def __init__(self, norms: Iterable[float] = (), spikes: Iterable[float] = ()) -> None:
        self._norms = deque(map(float, norms), maxlen=WINDOW)
        self._sorted = sorted(self._norms)
        self._spikes = deque(map(float, spikes), maxlen=_RISE_STEPS)  # An ordinary step has a 0 here.

    @property
    def typical(self) -> float | None:
        return self._sorted[int(_QUANTILE * (len(self._sorted) - 1))] if len(self._sorted) >= FEWEST else None

    def add(self, norm: float, clip_limit: float, skipped: bool) -> None:
        """Takes a finite norm. Spikes are kept out, until there are so many that they are the new level."""
        is_spike = skipped or spike_size(norm, self.typical, clip_limit)
        self._spikes.append(norm if is_spike else 0.0)
        if not is_spike and norm > 0:
            self._keep(norm)
        elif len(spikes := list(filter(None, self._spikes))) >= _RISE_SPIKES:
            self._spikes.clear()
            for each in spikes * 3:  # That is enough to reach the quantile in a full window.
                self._keep(each)

    def _keep(self, norm: float) -> None:
        if len(self._norms) == WINDOW:
            del self._sorted[bisect.bisect_left(self._sorted, self._norms[0])]
        self._norms.append(norm)
        bisect.insort(self._sorted, norm)

    def to_dict(self) -> dict[str, list[float]]:
        """Returns the arguments that rebuild it."""
        return {"norms": list(self._norms), "spikes": list(self._spikes)}
