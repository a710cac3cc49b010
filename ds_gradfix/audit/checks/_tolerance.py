"""Bounds how far rounding alone can take a gradient from the exact sum of its parts."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from ...compat.optimizers.adapter import OptimizerAdapter, full_size
from ...utils.lazy import accelerator, torch
from ...utils.types import Dtype, Tensor

_FINEST = 1e-4  # The fingerprints' own error in fp32 is a tenth of this.
_COARSEST = 0.5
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
    """Each addition of a micro-batch or a rank rounds once, by at most `roundoff` of its result."""

    roundoff: float
    micro_batches: int
    ranks: int
    fp16_scale: float  # This is the smallest scale at which gradients pass through fp16, or inf if they never do.

    def relative(self, alignment: Tensor) -> Tensor:
        """Independent errors grow with the root of their count, but the errors of parts that are alike add up.

        `alignment` is the norm of the sum over the sum of the norms, which is 1 for equal parts.
        """
        independent = 2 * math.sqrt(self.micro_batches + self.ranks + 2)
        systematic = (self.micro_batches + self.ranks) / 4 * alignment.square()
        return (self.roundoff * (independent + systematic)).clamp(_FINEST, _COARSEST)

    def absolute(self, elements: Tensor) -> Tensor:
        """Return what underflow can take from tensors with these numbers of elements."""
        underflow = _HALF_A_SUBNORMAL * (self.micro_batches + 1) * self.ranks / self.fp16_scale
        return elements.sqrt() * (underflow + _SMALLEST_WITH_A_SQUARE)
