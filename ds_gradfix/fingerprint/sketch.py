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

from ..utils.lazy import torch

WIDTH = 16
_BLOCK_ROWS = 2**18  # each block of rows reads the signs from its own offset
_OFFSET_STRIDE = 40503
_BLOCK = _BLOCK_ROWS * WIDTH
_HOST_CHUNK = 2**17  # elements whose signed copy stays in a core's own cache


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
    signs, parts = signs_on(tensor.device), list[Any]()
    size = _HOST_CHUNK if tensor.is_cpu else _BLOCK
    step = size // WIDTH
    signed = signs.new_empty(min(step, tensor.numel() // WIDTH + 2), WIDTH)
    for position, values in _runs(tensor.detach(), start, size):
        row, column = divmod(position, WIDTH)
        if column or len(values) % WIDTH:
            values = torch.nn.functional.pad(values, (column, -(column + len(values)) % WIDTH))
        block, row = divmod(row, _BLOCK_ROWS)
        first = block * _OFFSET_STRIDE % _BLOCK_ROWS + row
        run, run_signs = values.view(-1, WIDTH), signs[first : first + len(values) // WIDTH]
        for rows, own_signs in zip(run.split(step), run_signs.split(step)) if len(run) > step else [(run, run_signs)]:
            parts += _signed_sums(rows, own_signs, signed if len(rows) == len(signed) else signed[: len(rows)])
    if not parts:
        return signs.new_zeros(WIDTH + 1)
    return torch.cat(parts) if len(parts) == 2 else torch.cat(parts).view(-1, WIDTH + 1).sum(0)


def _signed_sums(rows: Any, signs: Any, signed: Any) -> tuple[Any, Any]:
    """Not a matrix product, which autocast or TF32 would round."""
    if rows.dtype == signed.dtype:
        torch.mul(rows, signs, out=signed)
    else:
        signed.copy_(rows).mul_(signs)
    flat = signed.view(-1)
    return signed.sum(0), flat.dot(flat).view(1)


def _runs(tensor: Any, start: int, size: int) -> Iterator[tuple[int, Any]]:
    """Flat runs in the order of flatten(), each with its position. None crosses a block, and no copy exceeds `size`."""
    if not tensor.numel():
        return
    if tensor.is_sparse:
        summed, width = tensor.float().coalesce(), tensor.numel() // len(tensor)
        for row in range(0, len(tensor), rows := max(1, size // width)):
            dense = summed.narrow_copy(0, row, min(rows, len(tensor) - row)).to_dense()
            yield from _runs(dense, start + row * width, size)
    elif tensor.is_contiguous() or tensor.numel() <= size:
        flat, end = tensor.contiguous().view(-1), start + tensor.numel()
        ragged = (start + -start % WIDTH, end - end % WIDTH) if len(flat) > size else ()  # padding copies
        edges = sorted({start, *range(start + -start % _BLOCK, end, _BLOCK), *ragged, end})
        for left, right in zip(edges, edges[1:]):
            yield left, flat[left - start : right - start]
    else:
        for part in tensor.chunk(2) if len(tensor) > 1 else [tensor[0]]:
            yield from _runs(part, start, size)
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
