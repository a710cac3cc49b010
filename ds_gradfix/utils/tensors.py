"""Passes over tensors of any size, layout and dtype, with no temporary that grows with the tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .lazy import accelerator, torch
from .types import Tensor

# These count elements. The host's chunk is smaller because its fp32 norm loses accuracy with the length.
_HOST_CHUNK, _DEVICE_CHUNK = 2**20, 2**22
_SAMPLED_WORDS = 256


def _chunk_size(tensor: Tensor) -> int:
    return _HOST_CHUNK if tensor.is_cpu else _DEVICE_CHUNK


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Yields dense views that together cover the tensor's values."""
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    size = _chunk_size(tensor)
    if tensor.numel() <= size:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(size)
    else:
        for half in tensor.chunk(2, tensor.shape.index(max(tensor.shape))):
            yield from chunks(half)


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """Sums in fp32, and leaves the result on the accelerator, without a host sync."""
    parts = [part for each in tensors if each.numel() for part in chunks(each)]
    device = accelerator().current_device_name()
    if not parts:
        return torch.zeros((), device=device)
    if {each.dtype for each in parts} == {torch.float32}:
        norms: Sequence[Tensor] = torch._foreach_norm(parts)
    else:
        norms = [torch.linalg.vector_norm((each.abs() if each.is_complex() else each).float()) for each in parts]
    return torch.stack([norm.to(device) for norm in norms]).square().sum()


def checksum(tensor: Tensor) -> Tensor:
    """Returns an integer on the tensor's device. It is exact, so that one changed bit shows."""
    first, *others = map(_checksum_of_words, _chunks_as_words(tensor.detach()))
    return sum(others, first)


def _chunks_as_words(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the tensor's bits as int64. The full chunks that need no copy come at once, as the rows of a matrix."""
    size = _chunk_size(tensor)
    if tensor.numel() > size and not tensor.is_sparse and tensor.is_contiguous():
        rows, rest = tensor.view(-1).tensor_split([tensor.numel() // size * size])
        if _is_in_words(rows[:size]):
            yield rows.view(-1, size).view(torch.int64)
            tensor = rest
    yield from (_as_words(part.reshape(-1)) for part in chunks(tensor))


def _checksum_of_words(words: Tensor) -> Tensor:
    """Flipped signs and swapped places can cancel in the sum. They do not in a sample's squared running sums."""
    running = (words[..., :: words.shape[-1] // _SAMPLED_WORDS + 1] >> 24).cumsum(-1)
    return words.sum() + (running * running).sum()


def _as_words(flat: Tensor) -> Tensor:
    """Pads the tensor to whole words of 64 bits, which can be summed without a wider copy."""
    if not _is_in_words(flat):
        flat = torch.cat([flat, flat.new_zeros(_per_word(flat) - len(flat) % _per_word(flat))])
    return flat.view(torch.int64)


def _per_word(tensor: Tensor) -> int:
    return max(1, 8 // tensor.element_size())


def _is_in_words(flat: Tensor) -> bool:
    per_word = _per_word(flat)
    return len(flat) > 0 and len(flat) % per_word == flat.storage_offset() % per_word == 0 and flat.stride(0) == 1


def differs_once_rounded(fine: Tensor, coarse: Tensor) -> Tensor:
    """Compares the bits of `coarse` with those of `fine` rounded to its dtype. The result is on its device."""
    size = _HOST_CHUNK // 8 if coarse.is_cpu else _DEVICE_CHUNK  # Small copies stay in the CPU's cache.
    pairs = zip(*(each.detach().reshape(-1).split(size) for each in (fine, coarse)))
    integers = {2: torch.int16, 4: torch.int32}.get(coarse.element_size(), torch.int64)
    flips = (
        (ours.to(theirs).view(integers) ^ theirs.view(integers)).view(torch.uint8).amax() for ours, theirs in pairs
    )
    return torch.stack(list(flips)).any()


def any_nonzero(tensor: Tensor) -> Tensor:
    """Leaves the result on the tensor's device, without a host sync."""
    first, *others = (part.any() for part in chunks(tensor.detach()))
    return sum(others, first)  # The sum of boolean tensors is their "or".


def read_numbers(values: Sequence[Tensor | float]) -> list[float]:
    """Reads a mixture of numbers and one-element tensors with a single host sync."""
    is_tensor = torch.is_tensor
    tensors = [value.reshape(()) if value.ndim else value for value in values if is_tensor(value)]
    if len({each.device for each in tensors}) > 1:
        tensors = [each.to(tensors[0].device) for each in tensors]
    read = iter(torch.stack(tensors).tolist() if tensors else ())
    return [next(read) if is_tensor(value) else value for value in values]


def as_floats(values: Sequence[Tensor | float]) -> list[float]:
    return list(map(float, read_numbers(values)))
