"""Finds the first step at which two runs diverge by more than rounding. docs/guides.md gives the tolerances."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Optional

from ..fingerprint.compare import Pair, compare
from . import data
from .format import Record
from .reader import JobJournal, JournalError, counted, name_run
from .redaction import differing_keys, redacted_config

# In each precision, rounding may change a first step's gradient, and a weight, by these shares.
_ROUNDING = {"fp32": (1e-3, 1e-5), "tf32": (0.02, 1e-5), "fp16": (0.02, 2**-10), "bf16": (0.1, 2**-7)}
_DRIFT = 1e-3  # The tolerance grows by at least this much in each step, as the runs' weights wander apart.
_HORIZON = 0.5  # Beyond this tolerance, only the learning rates and the skips are compared.
_LR_TOLERANCE = 1e-4
_KNOWN_FACTORS = {"ranks": "the number of ranks", "accumulation_steps": "the accumulation steps"}

Step = dict[str, Record]  # It holds one step's records by their type.
Stored = Sequence[Optional[float]]  # A journal has None for a number that is not finite.
Tensors = Mapping[str, Mapping[str, Stored]]  # The keys are a parameter's name, and then the kind of tensor.
_SMALL = 0.01  # A gradient below this share of the whole model's norm may be all rounding.
_ALIKE = 0.98  # Above this cosine, two tensors differ only by a factor.


@dataclass
class Divergence:
    step: int
    cause: str  # It is "parameters", "initial weights", "weights", "data", "skip", "rate", "gradient" or "update".
    text: str
    parameters: list[str] = field(default_factory=list)  # The worst comes first.
    factor: float | None = None  # This is B over A, where they differ by one factor alone.


@dataclass
class Diff:
    """Its fields are the keys of `diff --json`."""

    a: str
    b: str
    agree: bool = True
    first_step: int | None = None  # Only steps that both runs have count.
    last_step: int | None = None
    norms_compared_until: int | None = None
    fingerprinted_steps: int = 0
    largest_error: float = 0.0  # This is a gradient's, in the steps that agree.
    parting: Divergence | None = None
    notes: list[str] = field(default_factory=list)
    config_differences: list[str] = field(default_factory=list)  # These are the keys that differ.


def _steps_of(name: str, journal: JobJournal) -> Iterator[tuple[int, str, Step]]:
    records = (record for record in journal if record["type"] in ("step", "fingerprints"))
    for number, own in itertools.groupby(records, lambda record: record["step"]):
        if "step" in (step := {record["type"]: record for record in own}):
            yield number, name, step


def _merged_steps(a: JobJournal, b: JobJournal) -> Iterator[tuple[int, dict[str, Step]]]:
    """Yields each step's number, with its records under "A", "B" or both."""
    merged = heapq.merge(_steps_of("A", a), _steps_of("B", b), key=lambda each: each[0])
    for number, same in itertools.groupby(merged, lambda each: each[0]):
        yield number, {name: step for _, name, step in same}


def _start_of(journal: JobJournal) -> Record:
    if journal.job.is_mixed:
        raise JournalError(f"{journal.path} holds the records of jobs that ran at the same time. Run one again.")
    if (start := journal.start()) is None:
        raise JournalError(f"{journal.path} has no start record. Join its earlier part to it with `cat`.")
    return start


def _config_differences(*starts: Record) -> list[str]:
    """The first journals of version 1 hold a config as it was given, so it is redacted again."""
    kinds = {bool(each["releases"].get("deepspeed")) for each in starts}
    if len(kinds) > 1:
        return []
    one, other = (redacted_config(each.get("config") or {}, with_deepspeed=True in kinds) for each in starts)
    return list(differing_keys(one, other))


def diff_of(a: JobJournal, b: JobJournal) -> Diff:
    starts, unshared = (_start_of(a), _start_of(b)), Counter[str]()
    result = Diff(name_run(starts[0]), name_run(starts[1]), config_differences=_config_differences(*starts))
    comparison = _Comparison(starts[0]["run"], starts[1]["run"], result)
    for number, steps in _merged_steps(a, b):
        if len(steps) == 1:
            unshared.update(steps.keys())
            continue
        result.first_step, result.last_step = result.first_step or number, number
        result.parting = comparison.see(number, steps["A"], steps["B"])
        if result.parting is not None:
            result.agree = False
            return result
    if result.first_step is None:
        raise JournalError(f"{a.path} and {b.path} have no step in common.")
    if not result.fingerprinted_steps:
        raise JournalError(f"{a.path} and {b.path} have no fingerprinted step in common. Run both with audit_every=1.")
    result.notes += [f"{name} has {counted(unshared[name], 'step')} that the other lacks." for name in sorted(unshared)]
    return result


class _Comparison:
    """Compares two runs step by step, with a tolerance that grows as they drift apart."""

    def __init__(self, one: Record, other: Record, result: Diff) -> None:
        self._runs, self._result = (one, other), result
        by_run = (_ROUNDING.get(run["precision"], _ROUNDING["bf16"]) for run in self._runs)
        self._of_gradient, self._of_weight = map(max, zip(*by_run))
        self._moved_apart: dict[str, float] = defaultdict(float)  # It sums the differences of the updates seen.
        self._errors: dict[str, float] = defaultdict(float)  # It holds each gradient's largest error so far.
        self._next_fingerprinted: int | None = 1  # It is None once a step has been missed.
        self._noted_norm = False

    def see(self, number: int, one: Step, other: Step) -> Divergence | None:
        tolerance = max(self._of_gradient * math.sqrt(max(number, 1)), _DRIFT * number)
        ours, theirs = one["step"], other["step"]
        if (ours["skip_reason"] is None) != (theirs["skip_reason"] is None):
            name, record = ("A", ours) if ours["skip_reason"] is not None else ("B", theirs)
            return Divergence(number, "skip", f"{name} skipped it ({record['skip_reason']}), and the other applied it.")
        if ours["skip_reason"] is not None:
            self._next_fingerprinted = number + 1 if number == self._next_fingerprinted else None
            return None
        prints = [step["fingerprints"] for step in (one, other) if "fingerprints" in step]
        if tolerance <= _HORIZON and len(prints) == 2:
            divergence = self._see_tensors(number, tolerance, prints, _learning_rate_divergence(number, ours, theirs))
        else:
            divergence = _learning_rate_divergence(number, ours, theirs)
        if tolerance > _HORIZON or divergence is not None:
            return divergence
        self._result.norms_compared_until = number
        return self._see_norms(number, tolerance, ours, theirs)

    def _see_norms(self, number: int, tolerance: float, ours: Record, theirs: Record) -> Divergence | None:
        before, after = (
            _ratio(ours[key], theirs[key], tolerance) for key in ("grad_norm_pre_clip", "grad_norm_post_clip")
        )
        if after is not None:
            text = (
                f"B's gradient has {self._times(after)} the norm of A's. For the tensors, run both with audit_every=1."
            )
            return Divergence(number, "gradient", text)
        if before is not None and not self._noted_norm:
            self._noted_norm = True
            text = f"In step {number}, B's norm before clipping is {self._times(before)} A's. Clipping hides that."
            self._result.notes.append(text)
        return None

    def _see_tensors(
        self, number: int, tolerance: float, prints: list[Record], of_lr: Divergence | None
    ) -> Divergence | None:
        one, other = (each["tensors"] for each in prints)
        weights, gradients, updates = (_pairs_of(one, other, kind) for kind in ("weight", "gradient", "update"))
        if not weights:
            names = " and ".join(ascii(next(iter(each), "none")) for each in (one, other))
            raise JournalError(f"The runs have no parameter's name in common. Their first ones are {names}.")
        own = {**one, **other}
        if lone := [name for name in own if name not in weights and any(own[name]["update"])]:
            return Divergence(number, "parameters", "Only one of the runs updates these.", lone)
        if off := _beyond(
            weights, {name: self._drift(name, pair, number, tolerance) for name, pair in weights.items()}
        ):
            if number == 1:
                return Divergence(number, "initial weights", "The runs start from different weights.", list(off))
            return Divergence(number, "weights", "They differ before the step, as after a load or an edit.", list(off))
        floor = _floor_of(gradients)
        if off := _beyond(gradients, {name: tolerance * max(pair.size, floor) for name, pair in gradients.items()}):
            if all(each["data"] for each in prints) and data.differ(prints[0]["data"], prints[1]["data"]):
                text = "The weights are the same, but not the inputs. Check the sampler and the batch size."
                return Divergence(number, "data", text, list(off))
            return self._explain(number, "gradient", off, len(gradients), all(each["data"] for each in prints))
        for name, pair in gradients.items():
            self._errors[name] = max(self._errors[name], pair.error if pair.size > floor else math.inf)
            if pair.size > floor:
                self._result.largest_error = max(self._result.largest_error, pair.error)
        if of_lr is not None:
            return of_lr
        allowed = {name: self._allowed_update(name, pair, weights[name], tolerance) for name, pair in updates.items()}
        if off := _beyond(updates, allowed):
            return self._explain(number, "update", off, len(updates), True)
        for name, pair in updates.items():
            self._moved_apart[name] += pair.distance
        self._next_fingerprinted = number + 1 if number == self._next_fingerprinted else None
        self._result.fingerprinted_steps += 1
        return None

    def _drift(self, name: str, weight: Pair, number: int, tolerance: float) -> float:
        """Where steps have gone unseen, a weight that started from 0 may be all drift."""
        unseen = 0.0 if number == self._next_fingerprinted else 4 * math.sqrt(tolerance) * weight.size
        return self._of_weight * weight.size + 2 * self._moved_apart[name] + unseen

    def _allowed_update(self, name: str, update: Pair, weight: Pair, tolerance: float) -> float:
        """Adam's first steps go by signs. A gradient's error of e flips enough of them to give 2 * sqrt(e / pi)."""
        flips = 4 * math.sqrt(self._errors[name])
        return (tolerance + flips) * update.size + 2**-22 * weight.size if flips < math.inf else math.inf

    def _explain(self, number: int, kind: str, off: Mapping[str, Pair], total: int, same_data: bool) -> Divergence:
        factor = _factor_between(off)
        same = {
            "gradient": "The weights and the inputs are" if same_data else "The weights are",
            "update": "The gradients are",
        }
        text = f"{same[kind]} the same, but the {kind} differs in {len(off)} of {total} tensors. "
        pattern = f"B's is {self._times(factor)} A's." if factor else _pattern(off.values())
        if not factor and kind == "gradient" and any(run.get("dropout") for run in self._runs):
            pattern += " The model has dropout, which can do that alone. Turn it off for a comparison."
        return Divergence(number, kind, text + pattern, list(off), factor)

    def _times(self, factor: float) -> str:
        counts = {run[key]: name for key, name in _KNOWN_FACTORS.items() for run in self._runs if run[key] > 1}
        fits = (
            f"{factor:.3g} times ({'1 / ' if factor < 1 else ''}{name})"
            for count, name in counts.items()
            if factor > 0 and math.isclose(max(factor, 1 / factor), count, rel_tol=0.03)
        )
        return next(fits, f"{factor:.3g} times")


def _ratio(ours: float | None, theirs: float | None, tolerance: float) -> float | None:
    """Returns None if they are close, or if one is unknown."""
    if ours is None or theirs is None or math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=1e-12):
        return None
    return theirs / ours if ours else math.inf


def _learning_rate_divergence(number: int, ours: Record, theirs: Record) -> Divergence | None:
    if _ratio(ours["rate"], theirs["rate"], _LR_TOLERANCE) is None:
        return None
    return Divergence(number, "rate", f"The learning rate is {ours['rate']:.4g} in A, and {theirs['rate']:.4g} in B.")


def _pattern(pairs: Iterable[Pair]) -> str:
    pairs = list(pairs)
    for name, norms in (("A", [pair.one for pair in pairs]), ("B", [pair.other for pair in pairs])):
        if math.inf in norms:
            return f"In {name} it is not finite."
        if not any(norms):
            return f"In {name} it is 0."
    return f"It is off by up to {pairs[0].error:.1%}, and not by a common factor."


def _pairs_of(one: Tensors, other: Tensors, kind: str) -> dict[str, Pair]:
    return {name: _pair(one[name][kind], other[name][kind]) for name in one if name in other}


def _pair(one: Stored, other: Stored) -> Pair:
    """Two tensors that are both not finite count as equal. No two are closer than their norms are."""
    pair = compare(_numbers(one), _numbers(other))
    if math.inf in (pair.one, pair.other):
        return pair._replace(distance=0.0 if pair.one == pair.other else math.inf, cosine=0.0)
    return pair._replace(distance=max(pair.distance, abs(pair.one - pair.other)))


def _numbers(values: Stored) -> list[float]:
    *linear, squares = (math.inf if each is None else each for each in values)
    return [*linear, squares if all(map(math.isfinite, linear)) else math.inf]


def _floor_of(gradients: Mapping[str, Pair]) -> float:
    """Return the norm below which a gradient is too small to be judged against its own size."""
    return _SMALL * math.hypot(*(pair.size for pair in gradients.values() if math.isfinite(pair.size)))


def _beyond(pairs: Mapping[str, Pair], allowed: Mapping[str, float]) -> dict[str, Pair]:
    """Return the pairs that are further apart than is allowed, the worst first."""
    off = (name for name, pair in pairs.items() if pair.distance > allowed[name] or pair.distance == math.inf)
    return {name: pairs[name] for name in sorted(off, key=lambda name: -pairs[name].error)}


def _factor_between(pairs: Mapping[str, Pair]) -> float | None:
    """Return the factor from the first run's tensors to the second's, if it is the same for all."""
    if not all(0 < pair.one < math.inf and abs(pair.cosine) > _ALIKE for pair in pairs.values()):
        return None
    factors = sorted(math.copysign(pair.other / pair.one, pair.cosine) for pair in pairs.values())
    middle = factors[len(factors) // 2]
    is_common = factors[-1] - factors[0] <= 0.2 * abs(middle)
    return middle if is_common and abs(middle - 1) > min(pair.error for pair in pairs.values()) / 2 else None
