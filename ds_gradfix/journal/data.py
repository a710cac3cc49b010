"""A fingerprint of a step's inputs, and its loss. Neither depends on how the rows are shared out, ordered or padded."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..utils.lazy import torch
from ..utils.tensors import as_floats, dense_tensors_in
from ..utils.types import Tensor
from .format import MAX_NUMBER

# A table begins with two hashes of the integers, small enough for fp32 to add them up exactly over 8,192 ranks. A
# weighted sum of the floats and their sum of squares follow. The next number counts the inputs.
# Then come the sum and the mean of the rank's losses, and a 1 if it has any.
_PRIMES, _LARGE_PRIME = (2039, 2029), 2**31 - 1
_OF_INPUTS = len(_PRIMES) + 3
SIZE = _OF_INPUTS + 3
_ROUNDING = 0.03  # The floats may differ by this share of their norm, since one run may have them in bf16.


class InputFingerprint:
    def __init__(self) -> None:
        self._parts: list[Tensor] = []
        self.losses: list[Tensor | float] = []

    def see(self, inputs: Any) -> None:
        """Takes the (args, kwargs) of a training forward. Where there are input_ids, only the unmasked ones count."""
        given = next((each for each in (inputs[1], *inputs[0]) if isinstance(each, Mapping) and each), {})
        tokens, mask = given.get("input_ids"), given.get("attention_mask")
        if isinstance(tokens, torch.Tensor) and list(dense_tensors_in(tokens)):
            is_kept = mask != 0 if isinstance(mask, torch.Tensor) and mask.shape == tokens.shape else None
            self._parts.append(_of_integers(tokens, is_kept))
        else:
            found = (each for each in dense_tensors_in(inputs) if type(each) is torch.Tensor)
            tensors = (each.detach() for each in found if each.dim() and not each.is_complex())
            self._parts += [_of_floats(each) if each.is_floating_point() else _of_integers(each) for each in tensors]

    def table(self) -> Tensor:
        """Returns a tensor on the host. The ranks' tables can be added up."""
        zeros = torch.zeros(_OF_INPUTS, dtype=torch.float64, device="cpu")
        total, losses = sum((part.cpu().double() for part in self._parts), zeros), as_floats(self.losses)
        total[: len(_PRIMES)] %= total.new_tensor(_PRIMES)
        return torch.cat([total, total.new_tensor([sum(losses), sum(losses) / max(len(losses), 1), bool(losses)])])


def _of_integers(tensor: Tensor, mask: Tensor | None = None) -> Tensor:
    rows = tensor.reshape(len(tensor), -1).long()
    mask = torch.ones_like(rows) if mask is None else mask.reshape(rows.shape).long()
    mixed = (rows % _LARGE_PRIME * 48271 + mask.cumsum(1) * 69621) % _LARGE_PRIME
    by_row = (mixed * mixed % _LARGE_PRIME * mask).sum(1) % _LARGE_PRIME
    hashes = by_row * by_row % _LARGE_PRIME
    return torch.stack([*(hashes.remainder(prime).sum() % prime for prime in _PRIMES), *hashes.new_tensor([0, 0, 1])])


def _of_floats(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(len(tensor), -1).float()
    weights = torch.arange(rows.shape[1], device=rows.device).square().add(1).remainder(97).sin()
    sums = [(rows * weights).sum(), rows.square().sum()]
    return torch.stack([*rows.new_zeros(len(_PRIMES)), *sums, rows.new_ones(())])


def finished(total: Tensor) -> dict[str, list[float]]:
    """Turns the sum of the ranks' tables into the record's fields. It leaves out what no rank has seen."""
    *hashes, weighted, squares, count, loss_sum, loss_mean, ranks = total.tolist()
    fields = {"data": [*(each % prime for each, prime in zip(hashes, _PRIMES)), weighted, squares]} if count else {}
    if ranks and abs(loss_sum) < MAX_NUMBER:
        fields["loss"] = [loss_mean / ranks, loss_sum / ranks]
    return fields


def losses_differ(one: Sequence[float], other: Sequence[float], tolerance: float, gradient_norm: float) -> bool:
    """A loop may or may not have divided by the accumulation steps, so a mean may match a sum.

    The terms of a loss may cancel, as in GRPO. Its rounding then goes by the size of its gradient.
    """
    least = max(tolerance * gradient_norm, 1e-6)
    return not any(math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=least) for ours in one for theirs in other)


def differ(one: Sequence[float | None], other: Sequence[float | None]) -> bool:
    (*hashes, weighted, squares), (*other_hashes, other_weighted, other_squares) = (
        [value or 0.0 for value in each] for each in (one, other)
    )
    size = math.sqrt(max(squares, other_squares, 0))
    is_close = (
        abs(weighted - other_weighted) <= _ROUNDING * size and abs(squares - other_squares) <= _ROUNDING * size**2
    )
    return hashes != other_hashes or not is_close
