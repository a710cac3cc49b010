"""Holds one step's fingerprints of two runs against each other."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

Print = Sequence[Optional[float]]  # the linear numbers, and then the sum of squares; None for one that is not finite
Tensors = Mapping[str, Mapping[str, Print]]  # by name and kind

_SMALL = 0.01  # of the whole model's norm. The gradient of a tensor below that may be all rounding
_ALIKE = 0.98  # the cosine above which two tensors differ by a factor alone


class Pair(NamedTuple):
    """One tensor in the two runs."""

    distance: float
    one: float  # its norm in the first
    other: float
    cosine: float

    @property
    def size(self) -> float:
        return max(self.one, self.other)

    @property
    def error(self) -> float:
        if not math.isfinite(self.size):
            return 0.0 if self.one == self.other else math.inf
        return self.distance / self.size if self.size else 0.0


def pairs_of(one: Tensors, other: Tensors, kind: str) -> dict[str, Pair]:
    return {name: _pair(one[name][kind], other[name][kind]) for name in one if name in other}


def _pair(one: Print, other: Print) -> Pair:
    (*ours, our_norm), (*theirs, their_norm) = (_numbers(each) for each in (one, other))
    if math.inf in (our_norm, their_norm):
        return Pair(0.0 if our_norm == their_norm else math.inf, our_norm, their_norm, 0.0)
    lengths = math.hypot(*ours) * math.hypot(*theirs)
    cosine = sum(a * b for a, b in zip(ours, theirs)) / lengths if lengths else 0.0
    return Pair(max(math.dist(ours, theirs), abs(our_norm - their_norm)), our_norm, their_norm, cosine)


def _numbers(values: Print) -> list[float]:
    *linear, squares = (math.inf if each is None else each for each in values)
    return [*linear, math.sqrt(abs(squares)) if all(map(math.isfinite, linear)) else math.inf]


def floor_of(gradients: Mapping[str, Pair]) -> float:
    return _SMALL * math.hypot(*(pair.size for pair in gradients.values() if math.isfinite(pair.size)))


def beyond(pairs: Mapping[str, Pair], allowed: Mapping[str, float]) -> dict[str, Pair]:
    """Those that are further apart than that, the worst first."""
    off = (name for name, pair in pairs.items() if pair.distance > allowed[name] or pair.distance == math.inf)
    return {name: pairs[name] for name in sorted(off, key=lambda name: -pairs[name].error)}


def factor_between(pairs: Mapping[str, Pair]) -> float | None:
    """That by which the second run's are larger, if it is the same for all."""
    if not all(0 < pair.one < math.inf and abs(pair.cosine) > _ALIKE for pair in pairs.values()):
        return None
    factors = sorted(math.copysign(pair.other / pair.one, pair.cosine) for pair in pairs.values())
    middle = factors[len(factors) // 2]
    is_common = factors[-1] - factors[0] <= 0.2 * abs(middle)
    return middle if is_common and abs(middle - 1) > min(pair.error for pair in pairs.values()) / 2 else None
