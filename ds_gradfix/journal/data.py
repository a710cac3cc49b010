"""A few numbers for a step's inputs, which do not depend on how its rows are shared out, ordered or padded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..utils.lazy import torch

# Two hashes of the integers, small enough for fp32 to add them up exactly over 8,192 ranks. Then, of the floats, a
# weighted sum and the sum of squares. Then whether there was any input.
_PRIMES, _LARGE_PRIME = (2039, 2029), 2**31 - 1
SIZE = len(_PRIMES) + 3
_ROUNDING = 0.03  # of the floats' norm; one run may have them in bf16


class DataPrint:
    def __init__(self) -> None:
        self._parts: list[Any] = []

    def see(self, inputs: Any) -> None:
        """The (args, kwargs) of a training forward. With a mask, only the tokens count."""
        given = next((each for each in (inputs[1], *inputs[0]) if isinstance(each, Mapping) and each), {})
        tokens, mask = given.get("input_ids"), given.get("attention_mask")
        if torch.is_tensor(tokens):
            has_mask = getattr(mask, "shape", None) == getattr(tokens, "shape", ())
            self._parts.append(_of_integers(tokens, mask != 0 if has_mask else None))
        else:
            tensors = (each.detach() for each in _tensors_in(inputs))
            self._parts += [_of_floats(each) if each.is_floating_point() else _of_integers(each) for each in tensors]

    def table(self) -> Any:
        """On the host. The ranks' add up."""
        total = sum((part.cpu().double() for part in self._parts), torch.zeros(SIZE, dtype=torch.float64, device="cpu"))
        total[: len(_PRIMES)] %= total.new_tensor(_PRIMES)
        return total


def _tensors_in(value: Any) -> Iterator[Any]:
    if type(value) is torch.Tensor:
        if (
            value.layout == torch.strided
            and value.dim()
            and value.numel()
            and not (value.is_nested or value.is_complex())
        ):
            yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


def _of_integers(tensor: Any, mask: Any = None) -> Any:
    rows = tensor.reshape(len(tensor), -1).long()
    mask = torch.ones_like(rows) if mask is None else mask.reshape(rows.shape).long()
    mixed = (rows % _LARGE_PRIME * 48271 + mask.cumsum(1) * 69621) % _LARGE_PRIME
    by_row = (mixed * mixed % _LARGE_PRIME * mask).sum(1) % _LARGE_PRIME
    hashes = by_row * by_row % _LARGE_PRIME
    return torch.stack([*(hashes.remainder(prime).sum() % prime for prime in _PRIMES), *hashes.new_tensor([0, 0, 1])])


def _of_floats(tensor: Any) -> Any:
    rows = tensor.reshape(len(tensor), -1).float()
    weights = torch.arange(rows.shape[1], device=rows.device).square().add(1).remainder(97).sin()
    sums = [(rows * weights).sum(), rows.square().sum()]
    return torch.stack([*rows.new_zeros(len(_PRIMES)), *sums, rows.new_ones(())])


def finished(total: Any) -> list[float] | None:
    """From the sum of the ranks' tables; None if no rank has seen an input."""
    *hashes, weighted, squares, count = total.tolist()
    return [*(each % prime for each, prime in zip(hashes, _PRIMES)), weighted, squares] if count else None


def differ(one: Sequence[float | None], other: Sequence[float | None]) -> bool:
    (*hashes, weighted, squares), (*other_hashes, other_weighted, other_squares) = (
        [value or 0.0 for value in each] for each in (one, other)
    )
    size = math.sqrt(max(squares, other_squares, 0))
    is_close = (
        abs(weighted - other_weighted) <= _ROUNDING * size and abs(squares - other_squares) <= _ROUNDING * size**2
    )
    return hashes != other_hashes or not is_close
