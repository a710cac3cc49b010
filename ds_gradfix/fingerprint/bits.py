"""Exact sums of a weight's bits, for telling whether a gathered weight is its partitions put together.

The partitions' sums add up to the whole's. Each sum takes two operators and no large temporary, whatever the size.
"""

from __future__ import annotations

import itertools
import math

from ..utils.lazy import torch
from ..utils.types import Tensor


class Bits:
    """Views a weight of `size` elements as integers. With `start`, the tensor is the part that begins there."""

    def __init__(self, tensor: Tensor, size: int, start: int = 0) -> None:
        integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
        self._bits, self._start = tensor.contiguous().view(integers), start
        # With no factor in common, a shift by whole rows or partitions puts other elements into the sample.
        self._stride = next(it for it in itertools.count(int(size**0.25) + 1) if math.gcd(it, size) == 1)

    def total(self) -> Tensor:
        """One changed element shows here. The sum wraps around, since a wider dtype would copy the tensor."""
        return self._bits.sum(dtype=self._bits.dtype)

    def sample(self, start: int, length: int) -> Tensor:
        """Sum every few elements of this range of the weight. Elements that have changed places show here."""
        places = range(start + -start % self._stride, start + length, self._stride)
        offset = self._bits.storage_offset() + places.start - self._start
        return self._bits.as_strided((len(places),), (self._stride,), offset).sum()
