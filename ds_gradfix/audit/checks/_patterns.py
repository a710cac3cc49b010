"""Finds the pattern in a wrong gradient: a factor, a micro-batch, a rank, or a leftover."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...compat import gradient_path, parallel
from ...fingerprint.compare import distances
from ...fingerprint.layout import Exchange
from ...run_info import Symptom
from ...step import Step
from ...utils.lazy import torch
from ...utils.types import Tensor
from ..capture.window import Window
from ._comparison import Comparison
from ._parts import NEAR, Part, Scales, Suspect

_TENSORS_FITTED = 32  # Only the clearest are fitted, which gives at least 512 equations.
_LISTED = 16
_RANK_BITS, _SHARE_BITS = 20, 9  # With one more for a flag, a rank's bid fits an int32.

Explanation = tuple[Symptom, str]


class Marks(NamedTuple):
    """Flags for each row of the layout. They are the same on all replicas."""

    trusted: Tensor  # Nothing but DeepSpeed has touched these.
    wrong: Tensor
    excused: Tensor  # These differ too, but the script may have caused that.
    changed: Tensor  # The script has touched these.
    unreadable: Tensor
    uneven: Tensor


class Previous(NamedTuple):
    """The previous step's fingerprints before clipping, if it was audited. The last two are this rank's own."""

    expected: Tensor
    total: Tensor
    micro_batches: list[Tensor]


def explain(
    exchange: Exchange, window: Window, found: Comparison, marks: Marks, previous: Previous | None, step: Step
) -> tuple[Symptom, str, Tensor]:
    """All ranks call this. It also returns the wrong rows, since a part that is too small for `found` may show here.

    It takes more than one collective only if some stage has a fault.
    """
    wrong, sums = marks.wrong, found.sums
    share = found.clip * gradient_path.share_of_a_rank(window.adapter.engine)
    previous = previous if previous and previous.expected.shape == sums.expected.shape else None
    usable = marks.trusted & sums.distance.isfinite() & found.allowed.isfinite()
    scales, parts = Scales(found, usable, window.peak.squeeze(1).sqrt(), share), _own_parts(window, previous)
    own = scales.suspect(parts)
    if not exchange(parallel.on_any_rank, bool(own or wrong.any())):
        return Symptom.OTHER, "", wrong
    echo = scales.echo(window.micro_batches or [window.total])
    echo_of_others = exchange(parallel.reduce_over_replicas, echo, "SUM") - echo
    is_kept = own is not None and (wrong.any() or scales.shows_without(echo_of_others, own, parts))
    suspect, blame = _likeliest(exchange, window, own if is_kept else None)
    fit = _fit_of_clearest(exchange, window, found, wrong, share)
    if not wrong.any():
        if suspect is None or blame is None:
            return Symptom.OTHER, "", wrong
        return *blame, wrong.index_fill(0, torch.tensor(suspect.rows, dtype=torch.int64, device="cpu"), True)
    explanation = (
        _evident(found, marks, window.adapter.partitioned)
        or (blame if suspect and suspect.explains_all else None)
        or _factor(fit, found, wrong, gradient_path.suspect_factors(window.adapter, step))
        or _micro_batches(fit)
        or _leftover(fit, found, previous)
        or blame
        or _garbled(found, wrong)
    )
    return *explanation, wrong


def _own_parts(window: Window, previous: Previous | None) -> list[Part]:
    steps = [(window.total, window.micro_batches or [], False), *([(*previous[1:], True)] if previous else [])]
    return [
        Part(table, index, is_stale)
        for total, singles, is_stale in steps
        for index, table in [(None, total), *enumerate(singles if len(singles) > 1 else ())]
    ]


def _likeliest(exchange: Exchange, window: Window, own: Suspect | None) -> tuple[Suspect | None, Explanation | None]:
    """The rank whose parts explain the most tells the others, so that no message grows with the ranks."""
    engine, bid = window.adapter.engine, -1
    if own is not None:
        merit = own.explains_all << _SHARE_BITS | round(max(own.explained, 0) * (2**_SHARE_BITS - 1))
        bid = merit << _RANK_BITS | parallel.data_parallel_rank(engine)
    source = max(exchange(parallel.max_over_replicas, [bid])[0], 0) % 2**_RANK_BITS
    suspect, rank, count = exchange(parallel.from_replica, (own, parallel.own_rank(), window.backwards), source)
    is_alike = bool(own and suspect and suspect.weights[0] in own.weights)
    ((alike,),) = exchange(parallel.sum_over_replicas, [[is_alike]])
    return suspect, suspect and describe(suspect, rank, count, alike - 1)


def describe(suspect: Suspect, rank: int, micro_batches: int, others: int) -> Explanation:
    sentences = []
    for index, is_stale, weight in suspect.weights:
        subject = (
            f"Rank {rank}'s part" if index is None else f"Micro-batch {index + 1} of {micro_batches} on rank {rank}"
        )
        verbs: dict[float, str] = {0: "is missing", 1: "counted again", 2: "counted twice"}
        if weight != (not is_stale):
            when = ", from the previous step," if is_stale else ""
            sentences.append(f"{subject}{when} {verbs.get(weight, f'counted {weight:.2g} times')}.")
    if others > 0:
        sentences.insert(1, f"That also holds on {others:,} more of the ranks.")
    is_stale, index = any(each[1] for each in suspect.weights), suspect.weights[0][0]
    symptom = Symptom.STALE if is_stale else Symptom.REDUCTION if index is None else Symptom.MICRO_BATCHES
    return symptom, " ".join(sentences)


def _fit_of_clearest(exchange: Exchange, window: Window, found: Comparison, wrong: Tensor, share: float) -> _Fit:
    sizes = found.sums.expected.norm(dim=1)
    tied = window.layout.marks(parallel.tied_weights(window.adapter.engine)).squeeze(1) > 0
    usable = wrong & (sizes > found.allowed) & found.sums.received.isfinite().all(1)
    candidates = usable & ~tied if (usable & ~tied).any() else usable  # Tied weights have parts on other stages too.
    rows = sorted(candidates.nonzero().flatten().tolist(), key=lambda row: -sizes[row] / found.allowed[row])
    rows = exchange(parallel.from_replica, rows[:_TENSORS_FITTED])
    count = found.tolerance.micro_batches
    own = window.total.new_zeros(count if window.keeps(count) else 0, window.width * len(rows))
    for place, part in zip(own, window.micro_batches or ()):
        place += part[rows].flatten() * share
    return _Fit(found, rows, exchange(parallel.reduce_over_replicas, own, "SUM"))


class _Fit:
    """Fits weighted parts to the received gradient by least squares, with each tensor in units of its tolerance."""

    def __init__(self, found: Comparison, rows: list[int], micro_batches: Tensor) -> None:
        self.rows, self.allowed, self.micro_batches = rows, found.allowed[rows], micro_batches
        self.expected, self.received = found.sums.expected[rows].flatten(), found.sums.received[rows].flatten()
        self._width = found.sums.expected.shape[1]

    def holds(self, model: Tensor, slack: float = 1) -> bool:
        misfits = distances(self.received.view(-1, self._width), model.view(-1, self._width)) / self.allowed
        return bool(self.rows) and float(misfits.max()) <= slack

    def weights(self, parts: Tensor) -> list[float] | None:
        """Return each part's weight, or None if there are too few equations or no weights give what was received."""
        if not 0 < 2 * len(parts) <= len(self.received) or not parts.isfinite().all():
            return None
        units = self.allowed.repeat_interleave(self._width)
        weights = torch.linalg.pinv((parts / units).T) @ (self.received / units)
        # A part that is all zeros has no weight to find.
        weights = weights.where(parts.any(1), weights.new_ones(()))
        return weights.tolist() if self.holds(weights @ parts, max(1, float(weights.abs().max()))) else None


def _evident(found: Comparison, marks: Marks, partitioned: bool) -> Explanation | None:
    wrong, sums = marks.wrong, found.sums
    if not sums.received[wrong].isfinite().all() or not sums.received_norms[wrong].isfinite().all():
        return Symptom.NONFINITE, "It is NaN, inf or too large to square, and the step was applied all the same."
    if not sums.expected[wrong].isfinite().all():
        return Symptom.NONFINITE, "Autograd produced a NaN or an inf, or the loss was given no weight."
    if marks.uneven[wrong].all():
        return (
            Symptom.ACCUMULATION_COUNT,
            "Some terms of the loss are divided by the accumulation count more often than others.",
        )
    if not sums.received_norms[wrong].any():
        return Symptom.MISSING, "Nothing of it reached the optimizer."
    if not sums.expected[wrong].any():
        return Symptom.STALE, "Autograd produced none in this step, so it is left over or misplaced."
    if not partitioned and (distances(sums.received, sums.expected) <= found.allowed)[wrong].all():
        return Symptom.REDUCTION, "Each rank received its own gradient, and not the mean over the ranks."
    return None


def _factor(
    fit: _Fit, found: Comparison, wrong: Tensor, telling: Sequence[tuple[str, float, Symptom]]
) -> Explanation | None:
    weights = fit.weights(fit.expected.unsqueeze(0))
    # A factor near 0 would fit anything small.
    if weights is None or not fit.holds(weights[0] * fit.expected, 2 * abs(weights[0])):
        return None
    (factor,) = weights
    subject = "Every gradient is" if (wrong | ~found.sums.expected.any(1)).all() else "They are"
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
    return [index for index, each in enumerate(weights) if abs(each - weight) < NEAR]


def _micro_batches(fit: _Fit) -> Explanation | None:
    weights = fit.weights(fit.micro_batches) if len(fit.micro_batches) > 1 else None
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


def _leftover(fit: _Fit, found: Comparison, previous: Previous | None) -> Explanation | None:
    if previous is None:
        return None
    weights = fit.weights(torch.stack([fit.expected, previous.expected[fit.rows].flatten() * found.clip]))
    if weights is None or abs(weights[1]) < NEAR:
        return None
    return Symptom.STALE, f"The previous step's gradient is still in it, with a weight of {weights[1]:.2g}."


def _garbled(found: Comparison, wrong: Tensor) -> Explanation:
    sums, storage, text = found.sums, found.tolerance.storage, "No factor, micro-batch or rank explains it"
    in_half = dataclasses.replace(found.tolerance, accumulation=storage, reduction=storage)
    if not Comparison(sums, in_half, found.clip).off[wrong].any():
        return Symptom.ROUNDED_SUM, f"{text}, but sums in half precision would. They should be made in fp32."
    ratio = sums.received[wrong].norm() / sums.expected[wrong].norm()
    size = "It has about the right size, but other values. " if 2 / 3 < ratio < 3 / 2 else ""
    return Symptom.OTHER, f"{size}{text}: parts may be unreduced or overwritten."
