"""Passes over tensors of any size, layout and dtype, with no temporary that grows with the tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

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


def dense_tensors_in(value: object) -> Iterator[Tensor]:
    """Searches dicts, lists and tuples. It leaves out empty tensors, and subclasses other than Parameter."""
    if isinstance(value, torch.Tensor) and type(value) in (torch.Tensor, torch.nn.Parameter):
        if value.layout == torch.strided and not value.is_nested and value.numel():
            yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from dense_tensors_in(item)


def are_stand_ins() -> bool:
    """Under torch.func and a trace, the tensors that a hook sees are not those of a training step."""
    return torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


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
    first, *others = (checksums_of_rows(rows).sum() for rows in _chunks_as_rows(tensor.detach()))
    return sum(others, first)


def _chunks_as_rows(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the tensor in flat chunks. The full chunks that need no copy come at once, as the rows of a matrix."""
    size = _chunk_size(tensor)
    if tensor.numel() > size and not tensor.is_sparse and tensor.is_contiguous():
        rows, rest = tensor.view(-1).tensor_split([tensor.numel() // size * size])
        if _is_in_words(rows[:size]):
            yield rows.view(-1, size)
            tensor = rest
    yield from (part.reshape(-1) for part in chunks(tensor))


def checksums_of_rows(rows: Tensor) -> Tensor:
    """Flipped signs and swapped places can cancel in the sum. They do not in a sample's squared running sums."""
    words = _as_words(rows)
    running = (words[..., :: words.shape[-1] // _SAMPLED_WORDS + 1] >> 24).cumsum(-1)
    return words.sum(-1) + (running * running).sum(-1)


def _as_words(rows: Tensor) -> Tensor:
    """Pads each row to whole words of 64 bits, which can be summed without a wider copy."""
    if not _is_in_words(rows):
        missing = _per_word(rows) - rows.shape[-1] % _per_word(rows)
        rows = torch.cat([rows, rows.new_zeros((*rows.shape[:-1], missing))], -1)
    return rows.view(torch.int64)


def _per_word(tensor: Tensor) -> int:
    return max(1, 8 // tensor.element_size())


def _is_in_words(rows: Tensor) -> bool:
    per_word, length = _per_word(rows), rows.shape[-1]
    return length > 0 and length % per_word == rows.storage_offset() % per_word == 0 and rows.stride(-1) == 1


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


def set_gradient(param: Tensor, gradient: Tensor | None) -> None:
    """torch accepts only the parameter's `grad_dtype`, but DeepSpeed swaps in data of its own dtype."""
    accepted = getattr(param, "grad_dtype", None) if gradient is not None else None
    if gradient is None or accepted in (None, gradient.dtype):
        param.grad = gradient
    else:
        param.grad = holder = gradient.new_empty((), dtype=accepted).expand_as(gradient)
        holder.data = gradient


def zero_gradient(param: Tensor) -> Tensor:
    return torch.zeros_like(param, dtype=getattr(param, "grad_dtype", None))
