"""A fingerprint cuts a tensor into rows of WIDTH elements, and adds them up with fixed pseudo-random signs.

The map is linear, and depends only on an element's position in its parameter. So parts and sums can be fingerprinted
apart and added, and the distance between two fingerprints estimates that between the tensors.

Stored fingerprints depend on WIDTH and on the signs. Changing either needs a new version of the checkpoint's file.
"""

from __future__ import annotations

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..utils.lazy import torch
from ..utils.types import Tensor

WIDTH = 16
_BLOCK_ROWS = 2**18  # Each block of rows reads the signs from its own offset.
_OFFSET_STRIDE = 40503
_DEVICE_CHUNK = 2**22
_HOST_CHUNK = 2**17  # The signed copy of this many elements stays in a core's own cache.


@functools.cache
def signs_on(device: torch.device) -> Tensor:
    """The signs come from a hash, which no version of torch changes, and which leaves the random generators alone."""
    noise = torch.frombuffer(bytearray(hashlib.shake_128(b"ds_gradfix").digest(2 * _BLOCK_ROWS)), dtype=torch.uint8)
    return (noise % 2).to(device, torch.float32).mul_(2).sub_(1).unsqueeze(1)


def can_read(tensor: Tensor) -> bool:
    """Quantised tensors and other subclasses lack the kernels that a fingerprint needs."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
    return ordinary and tensor.layout in (torch.strided, torch.sparse_coo) and not tensor.is_complex()


def fingerprint(tensor: Tensor, start: int = 0, width: int = WIDTH) -> Tensor:
    """Return `width` linear numbers and then the sum of squares, in fp32 on the tensor's device, without a host sync.

    `start` is where this part lies in the flattened parameter. The width is a power of two from 16 to 4,096.
    """
    signs, parts = signs_on(tensor.device), list[Tensor]()
    size = _HOST_CHUNK if tensor.is_cpu else _DEVICE_CHUNK
    step = size // width
    signed = signs.new_empty(min(step, tensor.numel() // width + 2), width)
    for position, values in _runs(tensor.detach(), start, size, width):
        row, column = divmod(position, width)
        if column or len(values) % width:
            values = torch.nn.functional.pad(values, (column, -(column + len(values)) % width))
        block, row = divmod(row, _BLOCK_ROWS)
        first = block * _OFFSET_STRIDE % _BLOCK_ROWS + row
        run, run_signs = values.view(-1, width), signs[first : first + len(values) // width]
        for rows, own_signs in zip(run.split(step), run_signs.split(step)) if len(run) > step else [(run, run_signs)]:
            parts += _signed_sums(rows, own_signs, signed if len(rows) == len(signed) else signed[: len(rows)])
    if not parts:
        return signs.new_zeros(width + 1)
    return torch.cat(parts) if len(parts) == 2 else torch.cat(parts).view(-1, width + 1).sum(0)


def _signed_sums(rows: Tensor, signs: Tensor, signed: Tensor) -> tuple[Tensor, Tensor]:
    """This avoids a matrix product, which autocast or TF32 would round."""
    if rows.dtype == signed.dtype:
        torch.mul(rows, signs, out=signed)
    else:
        signed.copy_(rows).mul_(signs)
    flat = signed.view(-1)
    return signed.sum(0), flat.dot(flat).view(1)


def _runs(tensor: Tensor, start: int, size: int, width: int) -> Iterator[tuple[int, Tensor]]:
    """Yield the flattened tensor in runs, with their positions. No run crosses a block, and no copy exceeds `size`."""
    if not tensor.numel():
        return
    if tensor.is_sparse:
        summed, length = tensor.float().coalesce(), tensor.numel() // len(tensor)
        for row in range(0, len(tensor), rows := max(1, size // length)):
            dense = summed.narrow_copy(0, row, min(rows, len(tensor) - row)).to_dense()
            yield from _runs(dense, start + row * length, size, width)
    elif tensor.is_contiguous() or tensor.numel() <= size:
        flat, end = tensor.contiguous().view(-1), start + tensor.numel()
        # Padding makes a copy, so the ends that need it become short runs of their own.
        ragged = (start + -start % width, end - end % width) if len(flat) > size else ()
        block = _BLOCK_ROWS * width
        edges = sorted({start, *range(start + -start % block, end, block), *ragged, end})
        for left, right in zip(edges, edges[1:]):
            yield left, flat[left - start : right - start]
    else:
        for part in tensor.chunk(2) if len(tensor) > 1 else [tensor[0]]:
            yield from _runs(part, start, size, width)
            start += part.numel()


class Readings:
    """Holds small tensors of one shape, each for a parameter. They stay on their devices until they are read."""

    def __init__(self, readings: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        by_device: dict[torch.device, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for param, values in readings:
            by_device[values.device].append((param, values))
        self._stacks = [
            ([param for param, _ in pairs], torch.stack([values for _, values in pairs]))
            for pairs in by_device.values()
        ]

    def read(self) -> Iterator[tuple[list[Tensor], Tensor]]:
        """For each device, yield the parameters and their rows, copied to the host."""
        return ((params, stack.cpu()) for params, stack in self._stacks)

    def numbers(self) -> dict[Tensor, int]:
        """Return each parameter's sum, where the readings are single integers or flags."""
        sums: dict[Tensor, int] = defaultdict(int)
        for params, stack in self.read():
            for param, number in zip(params, stack.tolist()):
                sums[param] += number
        return dict(sums)
