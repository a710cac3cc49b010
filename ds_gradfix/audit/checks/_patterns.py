"""Finds the pattern in a wrong gradient: a factor, a micro-batch, a rank, or a leftover."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ... import messages
from ...compat import gradient_path, parallel
from ...fingerprint.compare import distances
from ...fingerprint.layout import Exchange
from ...fingerprint.sketch import WIDTH
from ...run_info import Symptom
from ...step import Step
from ...utils.lazy import torch
from ...utils.types import Tensor
from ..capture.window import Window

_TENSORS_FITTED = 32  # Only the clearest are fitted, which gives 512 equations.
_NEAR = 0.15  # A fitted weight this close to a whole number is taken for it.
_LISTED = 16

Explanation = tuple[Symptom, str]


class Comparison(NamedTuple):
    """The expected and the received gradient, by row of the layout. It is the same on all replicas."""

    expected: Tensor
    received: Tensor
    received_norms: Tensor
    allowed: Tensor
    errors: Tensor
    wrong: Tensor
    excused: Tensor  # These differ too, but the script may have caused that.
    changed: Tensor  # The script has touched these.
    uneven: Tensor
    previous: Tensor | None  # This is the previous step's expected gradient before clipping, if that was audited.
    share: float  # A rank's sum enters the expected gradient with this weight.
    clip: float


def explain(exchange: Exchange, window: Window, found: Comparison, backwards: int, step: Step) -> Explanation:
    """All ranks call this. It gathers the parts, in two more collectives, only if some stage has a wrong gradient."""
    engine, layout = window.adapter.engine, window.layout
    if not exchange(parallel.on_any_rank, bool(found.wrong.any())):
        return Symptom.OTHER, ""
    tied = layout.marks(parallel.tied_weights(engine)).squeeze(1) > 0  # Their parts lie on other stages too.
    usable = found.wrong & (found.expected.norm(dim=1) > found.allowed) & found.received.isfinite().all(1)
    candidates = usable & ~tied if (usable & ~tied).any() else usable
    clarity = found.expected.norm(dim=1) / found.allowed
    rows = sorted(candidates.nonzero().flatten().tolist(), key=lambda row: -clarity[row])[:_TENSORS_FITTED]
    rows = exchange(parallel.from_first_replica, rows)

    by_micro_batch = window.total.new_zeros(backwards, WIDTH * len(rows))
    for index, part in enumerate(window.micro_batches or ()):
        by_micro_batch[index] = part[rows].flatten()
    by_rank = by_micro_batch.new_zeros(layout.ranks, WIDTH * len(rows))
    by_rank[parallel.data_parallel_rank(engine)] = window.total[rows].flatten()
    parts = exchange(parallel.reduce_over_replicas, torch.cat([by_micro_batch, by_rank]) * found.share, "SUM")
    if not found.wrong.any():
        return Symptom.OTHER, ""
    fit = _Fit(found, rows)
    return (
        _evident(found, window.adapter.partitioned)
        or _factor(fit, found, gradient_path.suspect_factors(window.adapter, step))
        or _micro_batches(fit, parts[:backwards])
        or _ranks(fit, parts[backwards:], parallel.ranks_in(parallel.data_parallel_group(engine)))
        or _leftover(fit, found)
        or _garbled(found)
    )


class _Fit:
    """Fits weighted parts to the received gradient by least squares, with each tensor in units of its tolerance."""

    def __init__(self, found: Comparison, rows: list[int]) -> None:
        self.rows, self.allowed = rows, found.allowed[rows]
        self.expected, self.received = found.expected[rows].flatten(), found.received[rows].flatten()

    def holds(self, model: Tensor, slack: float = 1) -> bool:
        return bool(self.rows) and self.misfit(model) <= slack

    def misfit(self, model: Tensor) -> float:
        return float((distances(self.received.view(-1, WIDTH), model.view(-1, WIDTH)) / self.allowed).max())

    def weights(self, parts: Tensor) -> list[float] | None:
        """Return each part's weight, or None if there are too few equations or no weights give what was received."""
        if not 0 < 2 * len(parts) <= len(self.received) or not parts.isfinite().all():
            return None
        units = self.allowed.repeat_interleave(WIDTH)
        weights = torch.linalg.pinv((parts / units).T) @ (self.received / units)
        # A part that is all zeros has no weight to find.
        weights = weights.where(parts.any(1), weights.new_ones(()))
        return weights.tolist() if self.holds(weights @ parts, max(1, float(weights.abs().max()))) else None


def _evident(found: Comparison, partitioned: bool) -> Explanation | None:
    wrong = found.wrong
    if not found.received[wrong].isfinite().all() or not found.received_norms[wrong].isfinite().all():
        return Symptom.NONFINITE, "It is NaN, inf or too large to square, and the step was applied all the same."
    if not found.expected[wrong].isfinite().all():
        return Symptom.NONFINITE, "Autograd produced a NaN or an inf, or the loss was given no weight."
    if found.uneven[wrong].all():
        return (
            Symptom.ACCUMULATION_COUNT,
            "Some terms of the loss are divided by the accumulation count more often than others.",
        )
    if not found.received_norms[wrong].any():
        return Symptom.MISSING, "Nothing of it reached the optimizer."
    if not found.expected[wrong].any():
        return Symptom.STALE, "Autograd produced none in this step, so it is left over or misplaced."
    if not partitioned and (distances(found.received, found.expected) <= found.allowed)[wrong].all():
        return Symptom.REDUCTION, "Each rank received its own gradient, and not the mean over the ranks."
    return None


def _factor(fit: _Fit, found: Comparison, telling: Sequence[tuple[str, float, Symptom]]) -> Explanation | None:
    weights = fit.weights(fit.expected.unsqueeze(0))
    # A factor near 0 would fit anything small.
    if weights is None or not fit.holds(weights[0] * fit.expected, 2 * abs(weights[0])):
        return None
    (factor,) = weights
    subject = "Every gradient is" if (found.wrong | ~found.expected.any(1)).all() else "They are"
    if found.clip < 1 and math.isclose(factor * found.clip, 1, rel_tol=0.01):
        return Symptom.UNCLIPPED, f"{subject} {factor:.3g} times the expected one, as without any clipping."
    hidden = " That is before clipping, which may hide it in this step." if found.clip < 1 else ""
    fits = {
        (name, symptom): size
        for name, number, symptom in telling
        for size, exact in ((f"{number:.7g} times", number), (f"1/{number:.7g} of", 1 / number))
        if number != 1 and math.isclose(factor, exact, rel_tol=0.02)
    }
    if not fits:
        size = f"1/{1 / factor:.3g} of" if 0 < factor < 0.51 else f"{factor:.3g} times"
        return Symptom.SCALE, f"{subject} {size} the expected one.{hidden}"
    (_, symptom), size = next(iter(fits.items()))
    return symptom, f"{subject} {size} the expected one, which is {' and '.join(name for name, _ in fits)}.{hidden}"


def _with_weight(weights: Sequence[float], weight: int) -> list[int]:
    return [index for index, each in enumerate(weights) if abs(each - weight) < _NEAR]


def _micro_batches(fit: _Fit, parts: Tensor) -> Explanation | None:
    weights = fit.weights(parts) if len(parts) > 1 else None
    if weights is None:
        return None
    for weight, what in ((0, "did not count"), (2, "counted twice")):
        odd = _with_weight(weights, weight)
        if odd and len(odd) + len(_with_weight(weights, 1)) == len(weights):
            return Symptom.MICRO_BATCHES, f"{_name_micro_batches(odd)} of {len(weights)} {what}."
    return Symptom.MICRO_BATCHES, f"The micro-batches counted {_listed(weights)} times, and each should count once."


def _name_micro_batches(indices: list[int]) -> str:
    numbers = [str(index + 1) for index in indices]
    if len(numbers) == 1:
        return f"Micro-batch {numbers[0]}"
    if len(numbers) > 3 and indices[-1] - indices[0] == len(indices) - 1:
        return f"Micro-batches {numbers[0]} to {numbers[-1]}"
    return f"Micro-batches {', '.join(numbers[:-1])} and {numbers[-1]}"


def _listed(weights: Sequence[float]) -> str:
    shown = [f"{round(weight, 2) + 0:g}" for weight in weights[:_LISTED]]
    return ", ".join([*shown, "..."] if len(weights) > _LISTED else shown)


def _ranks(fit: _Fit, parts: Tensor, ranks: list[int]) -> Explanation | None:
    if len(ranks) < 2 or not fit.rows:
        return None
    # Leaving out one rank at a time needs no more equations for more ranks.
    likeliest = min(range(len(ranks)), key=lambda index: fit.misfit(fit.expected - parts[index]))
    if fit.holds(fit.expected - parts[likeliest]):
        return Symptom.REDUCTION, f"Rank {ranks[likeliest]}'s part is missing."
    if (weights := fit.weights(parts)) is None:
        return None
    missing = _with_weight(weights, 0)
    if missing and len(missing) + len(_with_weight(weights, 1)) == len(weights):
        return Symptom.REDUCTION, f"The parts of {messages.name_ranks([ranks[each] for each in missing])} are missing."
    return Symptom.REDUCTION, f"The ranks' parts counted {_listed(weights)} times, and each should count once."


def _leftover(fit: _Fit, found: Comparison) -> Explanation | None:
    if found.previous is None or found.previous.shape != found.expected.shape:
        return None
    weights = fit.weights(torch.stack([fit.expected, found.previous[fit.rows].flatten() * found.clip]))
    if weights is None or abs(weights[1]) < _NEAR:
        return None
    return Symptom.STALE, f"The previous step's gradient is still in it, with a weight of {weights[1]:.2g}."


def _garbled(found: Comparison) -> Explanation:
    ratio = found.received[found.wrong].norm() / found.expected[found.wrong].norm()
    size = "It has about the right size, but other values. " if 2 / 3 < ratio < 3 / 2 else ""
    return Symptom.OTHER, f"{size}No factor, micro-batch or rank explains it: parts may be unreduced or overwritten."
