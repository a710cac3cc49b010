"""A fingerprint cuts a tensor into rows of WIDTH elements, and adds them up with fixed pseudo-random signs.

The map is linear, and depends only on an element's position in its parameter. So parts and sums can be fingerprinted
apart and added, and the distance between two fingerprints estimates that between the tensors.

Stored fingerprints depend on WIDTH and on the signs. Changing either needs a new version of the checkpoint's file.
"""

from __future__ import annotations

import functools
import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..interrupts import reraise_if_from_script
from ..utils.lazy import torch
from ..utils.types import Dtype, Tensor

WIDTH = 16
_BLOCK_ROWS = 2**18  # Each block of rows reads the signs from its own offset.
_OFFSET_STRIDE = 40503
_DEVICE_CHUNK = 2**22
_HOST_CHUNK = 2**20
_HOST_DOT = 2**18  # The CPU's dot product loses accuracy with the length.
_PIECE = 2**28  # One product covers at most this many elements, whose signs take 32 MiB.
_TILE = 2**13  # A kernel's own running sum spans few rows, so that its rounding stays below 1e-6.


@functools.cache
def signs_on(device: torch.device, dtype: Dtype) -> Tensor:
    """The signs come from a hash, which no version of torch changes, and which leaves the random generators alone."""
    noise = torch.frombuffer(bytearray(hashlib.shake_128(b"ds_gradfix").digest(2 * _BLOCK_ROWS)), dtype=torch.uint8)
    return (noise % 2).float().mul_(2).sub_(1).to(device, dtype)


@functools.lru_cache(maxsize=4096)
def _signs(device: torch.device, dtype: Dtype, row: int, shape: tuple[int, ...]) -> Tensor:
    """Return a view of the signs from this row on. They must lie in one block."""
    first = row // _BLOCK_ROWS * _OFFSET_STRIDE % _BLOCK_ROWS + row % _BLOCK_ROWS
    return signs_on(device, dtype).as_strided(shape, (shape[-1],) * (len(shape) - 1) + (1,), first)


def prepare_for(param: Tensor) -> None:
    """Copy the signs to the device now, since that would drain a stream inside the backward."""
    for dtype in (torch.float32, param.dtype) if _has_exact_product(param) else (torch.float32,):
        signs_on(param.device, dtype)


def plain(tensor: Tensor) -> Tensor:
    """Return the ordinary tensor that holds a subclass's values, as in an FP8 weight, or else the tensor itself."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return tensor
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with torch._C.DisableTorchFunctionSubclass():
            return tensor.detach().as_subclass(torch.Tensor)
    names = getattr(tensor, "__tensor_flatten__", lambda: [()])()[0]
    inner = [getattr(tensor, name) for name in names]
    alike = [each for each in inner if (each.shape, each.dtype) == (tensor.shape, tensor.dtype)]
    return alike[0] if len(alike) == 1 else tensor


def can_read(tensor: Tensor) -> bool:
    """Quantised tensors and other subclasses lack the kernels that a fingerprint needs."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
    return ordinary and tensor.layout in (torch.strided, torch.sparse_coo) and not tensor.is_complex()


def fingerprint(tensor: Tensor, start: int = 0, width: int = WIDTH) -> Tensor:
    """Return `width` linear numbers and then the sum of squares, in fp32 on the tensor's device, without a host sync.

    `start` is where this part lies in the flattened parameter. The width is a power of two from 16 to 4,096.
    """
    tensor = tensor.detach() if tensor.requires_grad else tensor
    end, tile = start + tensor.numel(), max(_TILE, 64 * width)
    left, right = start + -start % tile, end - end % tile
    if left < right and _has_exact_product(tensor):
        pieces = _between(start, *range(left, right, _PIECE), right, end)
        if len(pieces) == 1:
            return _by_product(tensor.view(-1, tile // width, width), start // width)
        parts = [fingerprint(tensor.view(-1)[low - start : high - start], low, width) for low, high in pieces]
        return torch.stack(parts).sum(0)
    parts, size = list[Tensor](), _HOST_CHUNK if tensor.is_cpu else _DEVICE_CHUNK
    step, device = size // width, tensor.device
    for position, values in _runs(tensor, start, size, width):
        row, column = divmod(position, width)
        if column or values.numel() % width:
            values = torch.nn.functional.pad(values, (column, -(column + values.numel()) % width))
        for index, flat in enumerate(values.split(size) if values.numel() > size else [values]):
            signs = _signs(device, torch.float32, row + index * step, (flat.numel() // width,))
            parts += _sums_on_host(flat, signs) if flat.is_cpu else _sums_on_device(flat, signs)
    if not parts:
        return torch.zeros(width + 1, dtype=torch.float32, device=device)
    return torch.cat(parts) if len(parts) == 2 else torch.cat(parts).view(-1, width + 1).sum(0)


def _has_exact_product(tensor: Tensor) -> bool:
    """Half precision times a sign is exact, and CUDA can add that up in fp32 without a copy, from torch 2.8."""
    is_half = tensor.dtype in (torch.bfloat16, torch.float16) and not tensor.is_sparse and tensor.is_contiguous()
    if not is_half or getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False):
        return False
    return (tensor.is_cuda or tensor.is_meta) and _multiplies_into_fp32(tensor.device, tensor.dtype)


@functools.cache
def _multiplies_into_fp32(device: torch.device, dtype: Dtype) -> bool:
    """Older cards and ROCm refuse it too."""
    one = torch.ones((1, 1, 1), device=device, dtype=dtype)
    try:
        return torch.bmm(one, one, out_dtype=torch.float32).dtype == torch.float32
    except (TypeError, RuntimeError) as error:
        reraise_if_from_script(error)
        return False


def _by_product(tiles: Tensor, row: int) -> Tensor:
    """This takes the same few operators for any size. Neither autocast nor TF32 acts on such a product."""
    count, height, _ = tiles.shape
    end = row + count * height
    blocks = _between(row, *range(row + -row % _BLOCK_ROWS, end, _BLOCK_ROWS), end)
    signs = [_signs(tiles.device, tiles.dtype, low, ((high - low) // height, 1, height)) for low, high in blocks]
    sums = torch.bmm(torch.cat(signs) if len(signs) > 1 else signs[0], tiles, out_dtype=torch.float32).sum((0, 1))
    norm = torch.linalg.vector_norm(tiles, dtype=torch.float32)
    return torch.cat([sums, norm.pow(_two(tiles.device))])


@functools.cache
def _two(device: torch.device) -> Tensor:
    """As an exponent, it also makes a vector of a scalar, which saves an operator for each tensor."""
    return torch.full((1,), 2.0, dtype=torch.float32, device=device)


def _sums_on_device(flat: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """This avoids a matrix product in fp32, which autocast or TF32 would round."""
    flat = flat.to(torch.float32, copy=True)
    return flat.view(signs.numel(), -1).mul_(signs.unsqueeze(1)).sum(0), flat.dot(flat).view(1)


def _sums_on_host(flat: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """A weighted sum of rows writes nothing, and leaves them in the cache for their squares."""
    if flat.dtype != torch.float32:
        flat = _host_buffer(threading.get_ident(), _HOST_CHUNK)[: flat.numel()].copy_(flat)
    rows = signs.numel()
    sums = torch.embedding_bag(flat.view(rows, -1), *_bags(rows), per_sample_weights=signs)[0].sum(0)
    first, *others = (part.dot(part) for part in (flat.split(_HOST_DOT) if flat.numel() > _HOST_DOT else [flat]))
    return sums, sum(others, first).view(1)


@functools.lru_cache(maxsize=2)
def _host_buffer(thread: int, size: int) -> Tensor:
    """Fresh memory for each tensor would cost more in page faults than all the arithmetic."""
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.float32, device="cpu")


@functools.lru_cache(maxsize=8)
def _bags(rows: int) -> tuple[Tensor, Tensor]:
    every = torch.arange(rows, dtype=torch.int32, device="cpu")
    return every, every[:: _TILE // WIDTH].clone()


def _between(*edges: int) -> list[tuple[int, int]]:
    ordered = sorted(set(edges))
    return list(zip(ordered, ordered[1:]))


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
        for left, right in _between(start, *range(start + -start % block, end, block), *ragged, end):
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
