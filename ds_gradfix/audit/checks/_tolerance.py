"""Bounds how far rounding alone can take a gradient from the exact sum of its parts."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from ...compat.optimizers.adapter import OptimizerAdapter, full_size
from ...utils.lazy import accelerator, torch
from ...utils.types import Dtype, Tensor

_FINEST = 1e-4  # The fingerprints' own error in fp32 is a tenth of this.
_CASTS = 4
_SMALLEST_WITH_A_SQUARE = 2.0**-63  # The square of a smaller number underflows in fp32.
_HALF_A_SUBNORMAL = 2.0**-25  # This is the largest value that fp16 rounds to 0.
# The CPU sums a long fp32 tensor inexactly, for DeepSpeed and for PyTorch's own clipping alike.
_CPU_ERROR_PER_ELEMENT = 2**-28


def norm_tolerance(adapter: OptimizerAdapter, roundoff: float) -> float:
    """Some wrappers take the norm in the gradients' own dtype."""
    on_cpu = accelerator().device_name() == "cpu"
    longest = max(map(full_size, adapter.parameters()), default=0) if on_cpu else 0
    return max(5 * roundoff, 10 * _FINEST, _CPU_ERROR_PER_ELEMENT * longest)


def unit_roundoff(dtypes: Collection[Dtype]) -> float:
    return max(torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes)) / 2


@dataclass(frozen=True)
class Tolerance:
    """Each addition rounds once, by at most the unit roundoff of the dtype that it is made in, times its result."""

    storage: float  # This is the coarsest that a gradient is cast to on its way.
    accumulation: float
    reduction: float
    micro_batches: int
    ranks: int
    fp16_scale: float = math.inf  # This is the smallest scale at which gradients pass through fp16.
    repeats: int = 0  # So many more gradients have reached one parameter than there were backwards, as tiles do.

    def relative(self, alignment: Tensor) -> Tensor:
        """Independent errors grow with the root of their count, but the errors of parts that are alike add up.

        `alignment` is the norm of the sum over the sum of the norms, which is 1 for equal parts.
        """
        additions = (
            (self.storage, _CASTS + self.repeats),
            (self.accumulation, max(self.micro_batches - 1, 0)),
            (self.reduction, self.ranks - 1),
        )
        independent = 2 * math.sqrt(sum(count * roundoff**2 for roundoff, count in additions))
        systematic = (
            self.micro_batches * self.accumulation + self.repeats * self.storage + self.ranks * self.reduction
        ) / 4
        return (independent + systematic * alignment.square()).clamp(min=_FINEST)

    @property
    def most_lost_on_one_rank(self) -> float:
        """After one large part, the running sum may swallow each of the others whole."""
        return (self.micro_batches - 1) * self.accumulation + self.repeats * self.storage

    def reduction_may_lose(self, share: float) -> bool:
        return self.reduction * (2 * math.sqrt(self.ranks - 1) + self.ranks / 4) > share

    def swallowed(self, part: Tensor, own_peak: Tensor, whole: Tensor, root_of_squares: Tensor) -> Tensor:
        """All are norms. A cast swallows a small part only beside a few large ones, whose sum it leaves as it is."""
        reduction = self.reduction if self.ranks > 1 else 0.0
        lost = (max(reduction, _FINEST / 10) * whole).maximum(self.storage * root_of_squares)
        if self.micro_batches == 1:
            return lost
        return lost.maximum(self.accumulation * whole.minimum(own_peak.maximum(self.micro_batches * part)))

    def absolute(self, elements: Tensor) -> Tensor:
        """Return what underflow can take from tensors with these numbers of elements."""
        underflow = _HALF_A_SUBNORMAL * (self.micro_batches + self.repeats + 1) * self.ranks / self.fp16_scale
        return elements.sqrt() * (underflow + _SMALLEST_WITH_A_SQUARE)
