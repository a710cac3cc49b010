"""Exact sums of a tensor's bits. Each takes two operators and no large temporary, whatever the size."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

from ..utils.lazy import torch
from ..utils.tensors import checksum, checksums_of_rows
from ..utils.types import Tensor
from .sketch import Readings

_SEGMENTS = 16
_SMALL, _BATCH = 2**17, 2**20  # Tensors with few elements are copied into batches, to be read together.


class Bits:
    """Views a weight of `size` elements as integers. With `start`, the tensor is the part that begins there.

    The partitions' sums add up to the whole's, which tells whether a gathered weight is its partitions put together.
    """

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


class Checksums(Readings):
    """Checksums of many tensors, each for a parameter, in which one changed bit shows. They stay on their devices."""

    def __init__(self, tensors: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        super().__init__()
        alike: dict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        cursors: dict[torch.device, Tensor] = {}
        with torch.no_grad():
            for param, tensor in tensors:
                for part in _condense(tensor, cursors) if tensor.numel() else ():
                    alike[part.shape, part.dtype, part.device].append((param, part))
            for pairs in alike.values():
                count = _BATCH // pairs[0][1].numel()
                for batch in (pairs[first : first + count] for first in range(0, len(pairs), count)):
                    rows = torch.stack([part for _, part in batch]).reshape(len(batch), -1)
                    self._stacks.append(([param for param, _ in batch], checksums_of_rows(rows)))


def _condense(tensor: Tensor, cursors: dict[torch.device, Tensor]) -> list[Tensor]:
    """Return small tensors that change if this one does: the sums of its segments, and the ends that those leave."""
    count, size = tensor.numel(), tensor.element_size()
    if count <= _SMALL and not tensor.is_sparse:
        return [tensor]
    if tensor.is_sparse or not tensor.is_contiguous() or size >= 8:  # Flipped signs of whole words would cancel.
        return [checksum(tensor)]
    if tensor.device not in cursors:
        cursors[tensor.device] = tensor.new_empty(0, dtype=torch.int64)
    begin = int(tensor.storage_offset()) * size
    first = -(-begin // 8)
    length = ((begin + count * size) // 8 - first) // _SEGMENTS
    # This one operator takes the place of a slice and two views.
    words = cursors[tensor.device].set_(tensor.untyped_storage(), first, (_SEGMENTS, length), (length, 1))
    if words.numel() * 8 == count * size:
        return [words.sum(1)]
    end = 8 * (_SEGMENTS + 1)
    return [words.sum(1), tensor.as_strided((2, end), (count - end, 1))]
