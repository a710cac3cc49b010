"""Tells a weight that was only rounded from one that a script has changed."""

from collections.abc import Iterator

from .lazy import torch
from .tensors import sum_of_squares
from .types import Dtype, Tensor

USUAL_WEIGHT = 0.01  # A temporary change to a weight near 0 may be this large.
_CHUNK_ELEMENTS = 2**20


def rounding_tolerance(weight: Tensor) -> float:
    """Returns the relative error that adding something and taking it off again can leave, as SAM does."""
    return 2 * torch.finfo(weight.dtype).eps


def typical_size(weight: Tensor) -> float:
    """Returns twice the root mean square. Noise that a script adds for a while is of the order of the weights."""
    return 2 * float(sum_of_squares([weight]).nan_to_num(0, 0) / weight.numel()) ** 0.5


def is_close(weight: Tensor, other: Tensor, slack: float, size: float = 0.0) -> Tensor:
    return torch.isclose(weight, other.to(weight.dtype), slack, slack * max(size, USUAL_WEIGHT), equal_nan=True)


def side_by_side(master: Tensor, *weights: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields the master weights in chunks, each with the same elements of `weights`, moved to the master's device."""
    tensors = (master, *(each.detach() for each in weights))
    if not all(each.is_contiguous() for each in tensors):
        return iter([(master, *(each.reshape(master.shape).to(master.device) for each in tensors[1:]))])
    chunks = zip(*(each.view(-1).split(_CHUNK_ELEMENTS) for each in tensors))
    return ((ours, *(each.to(ours.device) for each in theirs)) for ours, *theirs in chunks)


def unrounded(weight: Tensor, source: Tensor, dtype: Dtype) -> Tensor:
    """Returns `weight`, with the exact elements of `source` wherever it holds only their rounding to `dtype`."""
    if dtype == weight.dtype:
        return weight
    exact = source.to(weight.dtype)
    return exact.where(is_close(weight, exact.to(dtype), rounding_tolerance(weight)), weight)
