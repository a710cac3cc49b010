"""Compares two fingerprints. The callers bring their own tolerances.

It works on plain numbers, so `ds-gradfix diff` needs no torch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..utils.types import Tensor


class Pair(NamedTuple):
    """What the fingerprints of two tensors show. A NaN or an inf in either carries over into these numbers."""

    distance: float  # This estimates the norm of the tensors' difference.
    one: float  # The two norms are exact.
    other: float
    estimated_size: float  # The larger norm, from the linear numbers. Those underflow much later than the squares.
    cosine: float

    @property
    def size(self) -> float:
        return max(self.one, self.other)

    @property
    def error(self) -> float:
        """The distance, relative to the larger tensor."""
        if not math.isfinite(self.size):
            return 0.0 if self.one == self.other else math.inf
        return self.distance / self.size if self.size else 0.0


def compare(one: Sequence[float], other: Sequence[float]) -> Pair:
    """Each fingerprint is its linear numbers, followed by the tensor's sum of squares."""
    (*ours, our_squares), (*theirs, their_squares) = one, other
    lengths = math.hypot(*ours), math.hypot(*theirs)
    product = math.prod(lengths)
    cosine = sum(a * b for a, b in zip(ours, theirs)) / product if product else 0.0
    norms = math.sqrt(abs(our_squares)), math.sqrt(abs(their_squares))
    return Pair(math.dist(ours, theirs), *norms, max(lengths), cosine)


def distances(one: Tensor, other: Tensor) -> Tensor:
    """Return `Pair.distance` for each row of two tables on the host that hold only the linear numbers."""
    return (one.double() - other).norm(dim=1)
