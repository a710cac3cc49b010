"""Measures the weight with which each of a rank's own parts has counted in the reduced gradient.

On many ranks, one part is smaller than the rounding of the sum. But that rounding points in no part's direction, so
each rank projects the residual onto its own fingerprints. Nothing here communicates.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NamedTuple

from ...utils.lazy import torch
from ...utils.types import Tensor
from ._comparison import Comparison

NEAR = 0.15  # A weight this close to a whole number is taken for it.
_LEAST_DEVIATION = 0.5
# A sum of terms with random signs exceeds so many times their root sum of squares less than once in 30 million.
_LEAST_SCORE = 6.0
_MOST_PICKS = 3
_NUMBERS_AT_ONCE = 2**17


class Part(NamedTuple):
    fingerprints: Tensor
    micro_batch: int | None  # None stands for the sum of all this rank's micro-batches.
    is_stale: bool = False  # It is from the previous step, so it should not count at all.


class Suspect(NamedTuple):
    """The parts of one rank that best explain the residual."""

    weights: list[tuple[int | None, bool, float]]  # Each has a part's `micro_batch` and `is_stale`, and its weight.
    explained: float  # This is their share of the squared residual.
    explains_all: bool  # With these weights, every tensor is within its tolerance.
    rows: list[int]  # The residual of these shows it.


class Weighing(NamedTuple):
    """Each field has an entry for each part."""

    deviation: Tensor  # The part has counted so many times more than it should.
    noise: Tensor
    gain: Tensor  # This much of the squared residual goes if the deviation is taken out.
    is_clear: Tensor  # Neither chance nor rounding can explain the deviation.


class Scales:
    """Weighs parts that should each count with `share`. `peak` is each row's largest running sum on this rank."""

    def __init__(self, found: Comparison, usable: Tensor, peak: Tensor, share: float) -> None:
        self._found, self._usable, self._peak, self._share = found, usable, peak * share, share
        # In these units, rounding makes each number about equally noisy.
        numbers = found.sums.elements.clamp(max=found.sums.expected.shape[1])
        self._units = (numbers.sqrt() / found.allowed).where(usable, 0.0).unsqueeze(1).float()
        # What all parts have in common tells none from another.
        self._left_out = [torch.nn.functional.normalize(self._scaled(found.sums.expected), dim=1)]
        self.residual = found.sums.received - found.sums.expected

    def echo(self, parts: Sequence[Tensor]) -> Tensor:
        """Returns the residual as these parts would make it up."""
        deviations = self.weigh(parts, self.residual).deviation.tolist()
        total = sum((part * deviation for part, deviation in zip(parts, deviations)), torch.zeros_like(self.residual))
        return self._scaled(total) * self._share

    def shows_without(self, echo: Tensor, suspect: Suspect, parts: Sequence[Part]) -> bool:
        """Rounding takes a little from many parts. If they are alike, that adds up, and looks like the loss of one.

        So the suspect must still show once the other ranks' echo is left out. Where rounding loses much, it is far from
        random, and the suspect must also explain most of the residual.
        """
        narrower = copy.copy(self)
        narrower._left_out = [*self._left_out, torch.nn.functional.normalize(self._distinct(echo), dim=1)]
        first = next(each.fingerprints for each in parts if each[1:] == suspect.weights[0][:2])
        deviation, noise, *_ = map(float, narrower.weigh([first], self.residual))
        stands_out = suspect.explained > 1 / 2 or not self._found.rounded.any()
        return stands_out and abs(deviation) > max(_LEAST_SCORE * noise, _LEAST_DEVIATION / 2)

    def _scaled(self, tables: Tensor) -> Tensor:
        return (tables.float() * self._units).nan_to_num_(0.0, 0.0, 0.0)

    def _distinct(self, scaled: Tensor) -> Tensor:
        for direction in self._left_out:
            scaled = scaled - (scaled * direction).sum(-1, keepdim=True) * direction
        return scaled

    def weigh(self, parts: Sequence[Tensor], residual: Tensor) -> Weighing:
        count, whole = max(1, _NUMBERS_AT_ONCE // residual.numel()), self._scaled(residual)
        stacks = (torch.stack(list(parts[first : first + count])) for first in range(0, len(parts), count))
        return Weighing(
            *map(torch.cat, zip(*(self._weigh(self._scaled(each).mul_(self._share), whole) for each in stacks)))
        )

    def _weigh(self, parts: Tensor, residual: Tensor) -> Weighing:
        own, units = self._distinct(parts), self._units.squeeze(1)
        sizes, products = own.norm(dim=2), (own * self._distinct(residual)).flatten(1)
        squares = sizes.square().sum(1)
        deviation, noise = (products.sum(1) / squares).nan_to_num(0.0), products.norm(dim=1) / squares
        # A running sum swallows whatever is added below its last bit, and that does point in the part's direction.
        swallowed = (self._found.swallowed(sizes / units, self._peak) * units).nan_to_num(0.0, 0.0)
        least = ((swallowed * sizes).sum(1) / squares).maximum(_LEAST_SCORE * noise).clamp(min=_LEAST_DEVIATION)
        gain = 2 * deviation * (parts * residual).sum((1, 2)) - deviation.square() * parts.square().sum((1, 2))
        return Weighing(deviation, noise, gain, deviation.abs() > least)

    def suspect(self, parts: Sequence[Part]) -> Suspect | None:
        """Picks parts one by one. Those that are not clear count only if they explain a fault that is already known."""
        if not self._usable.any():
            return None
        tables, is_stale = (
            [each.fingerprints for each in parts],
            torch.tensor([each.is_stale for each in parts], device="cpu"),
        )
        picked: list[Part] = []
        rest, best, are_clear = self.residual, None, True
        while len(picked) < _MOST_PICKS:
            weighing = self.weigh(tables, rest)
            possible = ~is_stale | (weighing.deviation > 0)
            if not (pool := weighing.is_clear & possible).any():
                pool, are_clear = possible & (weighing.deviation.abs() > NEAR) & self._is_off(rest), False
            if not pool.any():
                break
            picked.append(parts[int(weighing.gain.where(pool, -torch.inf).argmax())])
            rest, suspect = self._fit(picked)
            best = suspect if are_clear or suspect.explains_all else best
        return best

    def _is_off(self, rest: Tensor) -> bool:
        return bool((rest.norm(dim=1) > self._found.allowed)[self._usable].any())

    def _fit(self, picked: Sequence[Part]) -> tuple[Tensor, Suspect]:
        fingerprints = [each.fingerprints.double() for each in picked]
        tables = torch.stack(fingerprints) * self._share
        own, residual = self._distinct(self._scaled(tables)), self._distinct(self._scaled(self.residual))
        deviations = residual.flatten() @ torch.linalg.pinv(own.flatten(1))
        rest = self.residual - torch.tensordot(deviations.double(), tables, 1)
        weights = []
        for part, deviation, noise in zip(picked, deviations.tolist(), self.weigh(fingerprints, rest).noise.tolist()):
            weight = deviation + (not part.is_stale)
            is_whole = abs(weight - round(weight)) < min(max(NEAR, _LEAST_SCORE * noise), 2 * NEAR)
            weights.append((part.micro_batch, part.is_stale, round(weight) if is_whole else weight))
        before, after = (self._scaled(each).square().sum(1) for each in (self.residual, rest))
        explained, rows = float(1 - after.sum() / before.sum()), (after < before).nonzero().flatten().tolist()
        return rest, Suspect(weights, explained, not self._is_off(rest), rows)
