"""Compares the received gradient with the expected one. It is a pure function of tables, with a row for each tensor."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...utils.types import Tensor
from ._tolerance import Tolerance

MOST_ROUNDING = 0.1  # To lose more than this share to rounding is a fault too.
_TOO_COARSE = 0.15


class Sums(NamedTuple):
    """These are the same on all replicas. A part is one rank's micro-batch, with the weight that it should have."""

    expected: Tensor
    norms: Tensor  # The sum of the parts' norms.
    squares: Tensor  # The sum of their squared norms.
    peak: Tensor  # The sum of each rank's largest squared running sum.
    received: Tensor
    received_norms: Tensor
    distance: Tensor  # Where every rank steps the whole model, this is that of the rank which is furthest off.
    elements: Tensor


class Comparison:
    def __init__(self, sums: Sums, tolerance: Tolerance, clip: float = 1.0) -> None:
        self.sums, self.tolerance, self.clip = sums, tolerance, clip
        whole = sums.expected.norm(dim=1).maximum(sums.received_norms.minimum(sums.norms))
        # A sum may cancel, so rounding is measured against its parts too.
        self.size = whole.maximum(sums.squares.sqrt()).maximum(sums.peak.sqrt())
        self._relative = tolerance.relative((whole / sums.norms).nan_to_num(0.0).clamp(max=1))
        self._underflow = clip * tolerance.absolute(sums.elements)
        self.allowed = self._relative * self.size + self._underflow
        self.off = ~(sums.distance <= self.allowed) | ~sums.distance.isfinite()
        self.rounded = ~self.off & (sums.distance > MOST_ROUNDING * self.size + self._underflow)
        self.too_coarse = ~self.off & ~self.rounded & (sums.distance > _TOO_COARSE * self.size)

    def errors(self, wrong: Tensor) -> Tensor:
        """A fault is measured against the expected gradient, or else against what was received."""
        sums = self.sums
        against = sums.expected.norm(dim=1).where(wrong, self.size)
        against = against.where(against > 0, sums.received.norm(dim=1)).maximum(self._underflow / self._relative)
        return (sums.distance / against).where(sums.distance > 0, 0.0).nan_to_num(math.inf, math.inf)

    def size_of_fault(self, wrong: Tensor) -> float:
        """Leaves out what rounding may have caused, and measures against the parts, whose sum may be near 0."""
        shares = (self.sums.distance / self.size).nan_to_num(math.inf, math.inf)
        return float(shares.where(wrong & self.off & (shares > self.tolerance.most_lost_on_one_rank), 0.0).max())

    def swallowed(self, part: Tensor, own_peak: Tensor) -> Tensor:
        """Bounds what the additions that a part of this size goes through can take from it."""
        return self.tolerance.swallowed(part, own_peak, self.size, self.sums.squares.sqrt()) + self._underflow
