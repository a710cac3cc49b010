"""A tensor in a few numbers: its rows of WIDTH elements, added up with fixed pseudo-random signs.

The map is linear, and depends only on an element's position in its parameter. So parts and sums can be fingerprinted
apart and added, and the distance between two fingerprints estimates that between the tensors.

Stored fingerprints depend on WIDTH and on the signs. Changing either needs a new version of the checkpoint's file.
"""

from __future__ import annotations

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ..compat.lazy import torch

WIDTH = 16
_BLOCK_ROWS = 2**18  # each block of rows reads the signs from its own offset
_OFFSET_STRIDE = 40503
# In elements. Both divide a block.
_HOST_CHUNK, _DEVICE_CHUNK = 2**18, 2**22


@functools.cache
def signs_on(device: Any) -> Any:
    """From a hash, which no version of torch changes, and which leaves the random generators alone."""
    noise = torch.frombuffer(bytearray(hashlib.shake_128(b"ds_gradfix").digest(2 * _BLOCK_ROWS)), dtype=torch.uint8)
    return (noise % 2).to(device, torch.float32).mul_(2).sub_(1).unsqueeze(1)


def can_read(tensor: Any) -> bool:
    """Quantised tensors and other subclasses lack the kernels."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
    return ordinary and tensor.layout in (torch.strided, torch.sparse_coo) and not tensor.is_complex()


def fingerprint(tensor: Any, start: int = 0) -> Any:
    """WIDTH numbers and then the sum of squares, in fp32 on the tensor's device, without a host sync.

    `start` is where this part lies in the flattened parameter.
    """
    signs, parts = signs_on(tensor.device), []
    for position, values in _chunks(tensor.detach(), start, _HOST_CHUNK if tensor.is_cpu else _DEVICE_CHUNK):
        row, column = divmod(position, WIDTH)
        if column or len(values) % WIDTH:
            values = torch.nn.functional.pad(values, (column, -(column + len(values)) % WIDTH))
        block, row = divmod(row, _BLOCK_ROWS)
        first = block * _OFFSET_STRIDE % _BLOCK_ROWS + row
        rows, own_signs = values.view(-1, WIDTH), signs[first : first + len(values) // WIDTH]
        # Not a matrix product, which autocast or TF32 would round.
        signed = rows * own_signs if rows.dtype == torch.float32 else rows.float().mul_(own_signs)
        flat = signed.view(-1)
        parts += [signed.sum(0), flat.dot(flat).view(1)]
    if not parts:
        return signs.new_zeros(WIDTH + 1)
    return torch.cat(parts) if len(parts) == 2 else torch.cat(parts).view(-1, WIDTH + 1).sum(0)


def _chunks(tensor: Any, start: int, size: int) -> Iterator[tuple[int, Any]]:
    """Flat runs in the order of flatten(), each with its position. None crosses a multiple of `size`."""
    if not tensor.numel():
        return
    if tensor.is_sparse:
        summed, width = tensor.float().coalesce(), tensor.numel() // len(tensor)
        for row in range(0, len(tensor), rows := max(1, size // width)):
            dense = summed.narrow_copy(0, row, min(rows, len(tensor) - row)).to_dense()
            yield from _chunks(dense, start + row * width, size)
    elif tensor.is_contiguous() or tensor.numel() <= size:
        flat, end = tensor.contiguous().view(-1), start + tensor.numel()
        for edge in range(start - start % size, end, size):
            yield max(edge, start), flat[max(edge - start, 0) : edge + size - start]
    else:
        for part in tensor.chunk(2) if len(tensor) > 1 else [tensor[0]]:
            yield from _chunks(part, start, size)
            start += part.numel()


class Readings:
    """Small tensors of one shape, each for a parameter. They stay on their devices until they are read."""

    def __init__(self, readings: Iterable[tuple[Any, Any]] = ()) -> None:
        by_device: dict[Any, list[tuple[Any, Any]]] = defaultdict(list)
        for param, values in readings:
            by_device[values.device].append((param, values))
        self._stacks = [
            ([param for param, _ in pairs], torch.stack([values for _, values in pairs]))
            for pairs in by_device.values()
        ]

    def read(self) -> Iterator[tuple[list[Any], Any]]:
        """The parameters, and their rows on the host."""
        return ((params, stack.cpu()) for params, stack in self._stacks)

    def numbers(self) -> dict[Any, Any]:
        """For single numbers: each parameter's sum."""
        sums: dict[Any, Any] = defaultdict(int)
        for params, stack in self.read():
            for param, number in zip(params, stack.tolist()):
                sums[param] += number
        return dict(sums)
