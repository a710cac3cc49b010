"""Passes over tensors of any size, layout and dtype, with no temporary that grows with the tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .lazy import accelerator, torch

# In elements. The host's is smaller because its fp32 norm loses accuracy with the length.
_HOST_CHUNK, _DEVICE_CHUNK = 2**20, 2**22
_SAMPLED_WORDS = 256


def _chunk_size(tensor: Any) -> int:
    return _HOST_CHUNK if tensor.is_cpu else _DEVICE_CHUNK


def chunks(tensor: Any) -> Iterator[Any]:
    """Dense views that cover the tensor's values."""
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    size = _chunk_size(tensor)
    if tensor.numel() <= size:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(size)
    else:
        for half in tensor.chunk(2, tensor.shape.index(max(tensor.shape))):
            yield from chunks(half)


def sum_of_squares(tensors: Sequence[Any]) -> Any:
    """In fp32, on the accelerator, without a host sync."""
    parts = [part for each in tensors if each.numel() for part in chunks(each)]
    device = accelerator().current_device_name()
    if not parts:
        return torch.zeros((), device=device)
    if {each.dtype for each in parts} == {torch.float32}:
        norms = torch._foreach_norm(parts)
    else:
        norms = [torch.linalg.vector_norm((each.abs() if each.is_complex() else each).float()) for each in parts]
    return torch.stack([norm.to(device) for norm in norms]).square().sum()


def checksum(tensor: Any) -> Any:
    """Exact, so that one changed bit shows. Stays on the tensor's device."""
    first, *others = map(_checksum_of_words, _chunks_as_words(tensor.detach()))
    return sum(others, first)


def _chunks_as_words(tensor: Any) -> Iterator[Any]:
    """Whole chunks that need no copy come at once, as rows."""
    size = _chunk_size(tensor)
    if tensor.numel() > size and not tensor.is_sparse and tensor.is_contiguous():
        rows, rest = tensor.view(-1).tensor_split([tensor.numel() // size * size])
        if _is_in_words(rows[:size]):
            yield rows.view(-1, size).view(torch.int64)
            tensor = rest
    yield from (_as_words(part.reshape(-1)) for part in chunks(tensor))


def _checksum_of_words(words: Any) -> Any:
    """Flipped signs and swapped places can cancel in the sum. They do not in a sample's squared running sums."""
    running = (words[..., :: words.shape[-1] // _SAMPLED_WORDS + 1] >> 24).cumsum(-1)
    return words.sum() + (running * running).sum()


def _as_words(flat: Any) -> Any:
    """Of 64 bits, whose sum needs no wider copy."""
    if not _is_in_words(flat):
        flat = torch.cat([flat, flat.new_zeros(_per_word(flat) - len(flat) % _per_word(flat))])
    return flat.view(torch.int64)


def _per_word(tensor: Any) -> int:
    return max(1, 8 // tensor.element_size())


def _is_in_words(flat: Any) -> bool:
    per_word = _per_word(flat)
    return len(flat) > 0 and len(flat) % per_word == flat.storage_offset() % per_word == 0 and flat.stride(0) == 1


def differs_once_rounded(fine: Any, coarse: Any) -> Any:
    """For two tensors of the same size, on any devices. Stays on that of `coarse`."""
    size = _HOST_CHUNK // 8 if coarse.is_cpu else _DEVICE_CHUNK  # the copies stay in the cache
    pairs = zip(*(each.detach().reshape(-1).split(size) for each in (fine, coarse)))
    integers = {2: torch.int16, 4: torch.int32}.get(coarse.element_size(), torch.int64)
    flips = (
        (ours.to(theirs).view(integers) ^ theirs.view(integers)).view(torch.uint8).amax() for ours, theirs in pairs
    )
    return torch.stack(list(flips)).any()


def any_nonzero(tensor: Any) -> Any:
    """Stays on the tensor's device."""
    first, *others = (part.any() for part in chunks(tensor.detach()))
    return sum(others, first)  # the sum of booleans is their "or"


def read_numbers(values: Sequence[Any]) -> list[Any]:
    """Reads a mixture of numbers and one-element tensors with a single host sync."""
    is_tensor = torch.is_tensor
    tensors = [value.reshape(()) if value.ndim else value for value in values if is_tensor(value)]
    if len({each.device for each in tensors}) > 1:
        tensors = [each.to(tensors[0].device) for each in tensors]
    read = iter(torch.stack(tensors).tolist() if tensors else ())
    return [next(read) if is_tensor(value) else value for value in values]


def as_floats(values: Sequence[Any]) -> list[float]:
    return list(map(float, read_numbers(values)))
