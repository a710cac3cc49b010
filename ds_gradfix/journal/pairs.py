"""Pairs up the stored fingerprints of two runs' tensors, and describes how they differ."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Optional

from ..fingerprint.compare import Pair, compare

Stored = Sequence[Optional[float]]  # A journal has None for a number that is not finite.
Tensors = Mapping[str, Mapping[str, Stored]]  # The keys are a parameter's name, and then the kind of tensor.
_SMALL = 0.01  # A gradient below this share of the whole model's norm may be all rounding.
_ALIKE = 0.98  # Above this cosine, two tensors differ only by a factor.


def pattern(pairs: Iterable[Pair]) -> str:
    pairs = list(pairs)
    for name, norms in (("A", [pair.one for pair in pairs]), ("B", [pair.other for pair in pairs])):
        if math.inf in norms:
            return f"In {name} it is not finite."
        if not any(norms):
            return f"In {name} it is 0."
    return f"It is off by up to {pairs[0].error:.1%}, and not by a common factor."


def pairs_of(one: Tensors, other: Tensors, kind: str) -> dict[str, Pair]:
    return {name: _pair(one[name][kind], other[name][kind]) for name in one if name in other}


def _pair(one: Stored, other: Stored) -> Pair:
    """Two tensors that are both not finite count as equal. No two are closer than their norms are."""
    pair = compare(_numbers(one), _numbers(other))
    if math.inf in (pair.one, pair.other):
        return pair._replace(distance=0.0 if pair.one == pair.other else math.inf, cosine=0.0)
    return pair._replace(distance=max(pair.distance, abs(pair.one - pair.other)))


def _numbers(values: Stored) -> list[float]:
    *linear, squares = (math.inf if each is None else each for each in values)
    return [*linear, squares if all(map(math.isfinite, linear)) else math.inf]


def floor_of(gradients: Mapping[str, Pair]) -> float:
    """Return the norm below which a gradient is too small to be judged against its own size."""
    return _SMALL * math.hypot(*(pair.size for pair in gradients.values() if math.isfinite(pair.size)))


def beyond(pairs: Mapping[str, Pair], allowed: Mapping[str, float]) -> dict[str, Pair]:
    """Return the pairs that are further apart than is allowed, the worst first."""
    off = (name for name, pair in pairs.items() if pair.distance > allowed[name] or pair.distance == math.inf)
    return {name: pairs[name] for name in sorted(off, key=lambda name: -pairs[name].error)}


def factor_between(pairs: Mapping[str, Pair]) -> float | None:
    """Return the factor from the first run's tensors to the second's, if it is the same for all."""
    if not all(0 < pair.one < math.inf and abs(pair.cosine) > _ALIKE for pair in pairs.values()):
        return None
    factors = sorted(math.copysign(pair.other / pair.one, pair.cosine) for pair in pairs.values())
    middle = factors[len(factors) // 2]
    is_common = factors[-1] - factors[0] <= 0.2 * abs(middle)
    return middle if is_common and abs(middle - 1) > min(pair.error for pair in pairs.values()) / 2 else None
