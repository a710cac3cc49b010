"""The recent gradient norms, against which a spike is measured. docs/journal.md gives the reasons for the numbers."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Iterable
from typing import Any

WINDOW, FEWEST = 100, 20
_QUANTILE = 0.9  # and not the median, as most steps of GRPO may have next to no gradient
EXTREME = 20  # times the typical norm
_BEYOND_LIMIT = 5  # times the clip limit, or 1 without one
_RISE_SPIKES, _RISE_STEPS = 5, 20  # so many in so few steps are a lasting rise


def is_extreme(norm: float, typical: float | None, clip_limit: float) -> bool:
    return typical is not None and norm > max(EXTREME * typical, _BEYOND_LIMIT * (clip_limit or 1))


class RecentNorms:
    def __init__(self, norms: Iterable[float] = (), spikes: Iterable[float] = ()) -> None:
        self._norms = deque(map(float, norms), maxlen=WINDOW)
        self._sorted = sorted(self._norms)
        self._spikes = deque(map(float, spikes), maxlen=_RISE_STEPS)  # 0 for an ordinary step

    @property
    def typical(self) -> float | None:
        return self._sorted[int(_QUANTILE * (len(self._sorted) - 1))] if len(self._sorted) >= FEWEST else None

    def add(self, norm: float, clip_limit: float, skipped: bool) -> None:
        """A finite norm. A spike is kept out, until there are so many that they are the new level."""
        is_spike = skipped or is_extreme(norm, self.typical, clip_limit)
        self._spikes.append(norm * is_spike)
        if not is_spike and norm > 0:
            self._keep(norm)
        elif len(spikes := list(filter(None, self._spikes))) >= _RISE_SPIKES:
            self._spikes.clear()
            for each in spikes * 3:  # enough of them to reach the quantile in a full window
                self._keep(each)

    def _keep(self, norm: float) -> None:
        if len(self._norms) == WINDOW:
            del self._sorted[bisect.bisect_left(self._sorted, self._norms[0])]
        self._norms.append(norm)
        bisect.insort(self._sorted, norm)

    def to_dict(self) -> dict[str, Any]:
        """The arguments that make it again."""
        return {"norms": list(self._norms), "spikes": list(self._spikes)}
