"""Finds the first step at which two runs diverge by more than rounding. docs/guides.md gives the tolerances."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Optional

from ..fingerprint.compare import Pair, compare
from . import data
from .format import Record
from .reader import JournalError

# In each precision, rounding may change a first step's gradient, and a weight, by these shares.
_ROUNDING = {"fp32": (1e-3, 1e-5), "tf32": (0.02, 1e-5), "fp16": (0.02, 2**-10), "bf16": (0.1, 2**-7)}
_DRIFT = 1e-3  # The tolerance grows by at least this much in each step, as the runs' weights wander apart.
HORIZON = 0.5  # Beyond this tolerance, only the optimizer's settings and the skips are compared.
_SETTING_TOLERANCE = 1e-4
_SENSITIVITY = 100  # A change of the weights by some share can change the gradient by up to so many times that.
_KNOWN_FACTORS = {"ranks": "the number of ranks", "accumulation_steps": "the accumulation steps"}

Step = dict[str, Record]  # It holds one step's records by their type.
_Both = tuple[Record, Record]
Stored = Sequence[Optional[float]]  # A journal has None for a number that is not finite.
Tensors = Mapping[str, Mapping[str, Stored]]  # The keys are a parameter's name, and then the kind of tensor.
_SMALL = 0.01  # A gradient below this share of the whole model's norm may be all rounding.
_ALIKE = 0.98  # Above this cosine, two tensors differ only by a factor.


@dataclass
class Divergence:
    step: int
    cause: str  # docs/reference.md lists them.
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
    steps_compared: int = 0  # These were compared at least by their norms, or both runs skipped them.
    steps_beyond_tolerance: int = 0
    tolerance: float = 0.0  # This is the widest that a gradient was held to.
    shortfall: str | None = None  # It says why too little was compared.
    not_compared: list[str] = field(default_factory=list)  # A journal lacks these, in some fingerprinted steps or all.
    fingerprinted_steps: int = 0
    largest_error: float = 0.0  # This is a gradient's, in the steps that agree.
    parting: Divergence | None = None
    notes: list[str] = field(default_factory=list)
    config_differences: list[str] = field(default_factory=list)  # These are the keys that differ.


class Comparison:
    """Compares two runs step by step. Unless one is given, the tolerance grows as they drift apart."""

    def __init__(self, one: Record, other: Record, result: Diff, tolerance: float | None) -> None:
        self._runs, self._result, self._grows = (one, other), result, tolerance is None
        by_run = (_ROUNDING.get(run["precision"], _ROUNDING["bf16"]) for run in self._runs)
        self._of_gradient, self._of_weight = max(by_run) if tolerance is None else (tolerance, tolerance)
        self._errors: dict[str, float] = defaultdict(float)  # It holds each gradient's largest error so far.
        self._small: set[str] = set()  # These gradients have been small enough to be all rounding.
        self._noted_norm = self._has_resumed = False
        self._start_at(0)

    def _start_at(self, number: int) -> None:
        self._first = self._first_unseen = number  # Every step between these two was skipped or fingerprinted.
        self._last_seen = number - 1  # The tensors were last compared in this step.
        self._moved_apart: dict[str, float] = defaultdict(float)  # It sums the differences of the updates seen.
        self._odd_update: Divergence | None = None  # This is the first that the gradients did not explain.

    def see(self, number: int, one: Step, other: Step) -> Divergence | None:
        ours, theirs, result = one["step"], other["step"], self._result
        prints = [step["fingerprints"] for step in (one, other) if "fingerprints" in step]
        self._has_resumed |= "resume" in one or "resume" in other
        if number == result.first_step:
            self._start_at(number)
        if self._has_resumed and len(prints) == 2:
            self._has_resumed = False
            weights = _pairs_of(prints[0]["tensors"], prints[1]["tensors"], "weight")
            if all(pair.error <= _ROUNDING["fp32"][1] for pair in weights.values()):  # It was the same checkpoint.
                self._start_at(number)
        age = number - self._first + 1
        tolerance = max(self._of_gradient * math.sqrt(max(age, 1)), _DRIFT * age) if self._grows else self._of_gradient
        result.steps_compared += tolerance <= HORIZON
        result.steps_beyond_tolerance += tolerance > HORIZON
        if (ours["skip_reason"] is None) != (theirs["skip_reason"] is None):
            name, record = ("A", ours) if ours["skip_reason"] is not None else ("B", theirs)
            return Divergence(number, "skip", f"{name} skipped it ({record['skip_reason']}), and the other applied it.")
        if ours["skip_reason"] is not None:
            self._first_unseen += number == self._first_unseen
            self._last_seen += number == self._last_seen + 1
            return None
        of_settings = _learning_rate_divergence(number, ours, theirs)
        if len(prints) == 2:
            of_settings = of_settings or self._see_settings(number, prints)
        if tolerance > HORIZON:
            return of_settings
        result.norms_compared_until, result.tolerance = number, max(result.tolerance, tolerance)
        last_seen, found = self._last_seen, of_settings
        if len(prints) == 2:
            found = self._see_tensors(number, tolerance, prints, (ours, theirs), of_settings)
        found = found or self._see_norms(number, tolerance, ours, theirs)
        if found is None or found.step <= last_seen + 1:
            return found
        # After steps without fingerprints, a setting that differs is the likelier cause of whatever else does.
        found = of_settings or found
        if found.cause not in ("rate", "data"):
            found.text += f" It may have begun from step {last_seen + 1:,} on, where no tensors were compared."
        return found

    def _both_have(self, prints: list[Record], key: str, name: str) -> bool:
        have = all(each.get(key) for each in prints)
        if not have and name not in self._result.not_compared:
            self._result.not_compared.append(name)
        return have

    def _see_settings(self, number: int, prints: list[Record]) -> Divergence | None:
        """Goes by parameter, since the runs may group theirs in other ways."""
        if not self._both_have(prints, "groups", "optimizer's settings"):
            return None
        one, other = ({name: it["settings"] for it in each["groups"] for name in it["parameters"]} for each in prints)
        off: dict[tuple[str, float, float], list[str]] = defaultdict(list)
        for name in filter(other.__contains__, one):
            for key, value in one[name].items():
                if _ratio(value, other[name].get(key), _SETTING_TOLERANCE, 0) is not None:
                    off[key, value, other[name][key]].append(name)
        for (key, ours, theirs), names in off.items():
            text = f"The optimizer's {key} is {ours:.5g} in A, and {theirs:.5g} in B."
            return Divergence(number, "rate" if key == "lr" else "settings", text, names)
        return None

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
        self, number: int, tolerance: float, prints: list[Record], steps: _Both, of_settings: Divergence | None
    ) -> Divergence | None:
        """Goes through a step in the order in which it runs, so that the earliest cause is named."""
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
            if number == self._first:
                return Divergence(number, "initial weights", "The runs start from different weights.", list(off))
            return Divergence(number, "weights", "They differ before the step, as after a load or an edit.", list(off))
        floor = _floor_of(gradients)
        off = _beyond(gradients, {name: tolerance * max(pair.size, floor) for name, pair in gradients.items()})
        if found := self._see_gradients(number, tolerance, prints, steps, off):
            return self._traced_back(found, weights, gradients) or found
        for name, pair in gradients.items():
            self._errors[name] = max(self._errors[name], pair.error)
            if pair.size > floor:
                self._result.largest_error = max(self._result.largest_error, pair.error)
            else:
                self._small.add(name)
        return of_settings or self._see_updates(number, tolerance, weights, updates)

    def _see_gradients(
        self, number: int, tolerance: float, prints: list[Record], steps: _Both, off: Mapping[str, Pair]
    ) -> Divergence | None:
        has_data, has_loss = self._both_have(prints, "data", "inputs"), self._both_have(prints, "loss", "loss")
        norm = max(each["grad_norm_pre_clip"] or 0.0 for each in steps)
        loss_differs = has_loss and data.losses_differ(prints[0]["loss"], prints[1]["loss"], tolerance, norm)
        if not (off or loss_differs):
            return None
        if has_data and data.differ(prints[0]["data"], prints[1]["data"]):
            text = "The weights are the same, but not the inputs. Check the sampler and the batch size."
            return Divergence(number, "data", text, list(off))
        same = "The weights and the inputs are" if has_data else "The weights are"
        if loss_differs:
            ours, theirs = (each["loss"][0] for each in prints)
            text = f"{same} the same, but the loss is {ours:.5g} in A, and {theirs:.5g} in B."
            found = Divergence(number, "loss", text, list(off), _factor_between(off) if off else None)
        else:
            found = self._explain(number, "gradient", off, len(prints[0]["tensors"]), same)
        limits = [each["clip_limit"] or math.inf for each in steps]
        if limits[0] != limits[1] and min(limits) < norm and not loss_differs:
            found.text += f" The clip limit is {limits[0]:g} in A, and {limits[1]:g} in B."
        elif not found.factor and any(run.get("dropout") for run in self._runs):
            found.text += " The model has dropout, which can do that alone. Turn it off for a comparison."
        return found

    def _traced_back(
        self, found: Divergence, weights: Mapping[str, Pair], gradients: Mapping[str, Pair]
    ) -> Divergence | None:
        """An update that passed is the cause if it has moved the weights far enough apart to explain the gradients."""
        if (odd := self._odd_update) is None or found.cause == "data":
            return None
        moved = math.hypot(*(self._moved_apart[name] for name in odd.parameters))
        size = math.hypot(*(pair.size for pair in weights.values()))
        error = math.hypot(*(pair.distance for pair in gradients.values()))
        if not 0 < error * size <= _SENSITIVITY * moved * math.hypot(*(pair.size for pair in gradients.values())):
            return None
        return replace(odd, text=f"{odd.text} That shows in the {found.cause} of step {found.step:,}.")

    def _see_updates(
        self, number: int, tolerance: float, weights: Mapping[str, Pair], updates: Mapping[str, Pair]
    ) -> Divergence | None:
        def allowed(name: str, share: float) -> float:
            """Adam's first steps go by signs. A gradient's error of e flips enough of them to give 2 * sqrt(e / pi)."""
            return (share + 4 * math.sqrt(self._errors[name])) * updates[name].size + 2**-22 * weights[name].size

        limits = {name: math.inf if name in self._small else allowed(name, tolerance) for name in updates}
        if off := _beyond(updates, limits):
            return self._explain(number, "update", off, len(updates), "The gradients are")
        if self._odd_update is None and (odd := _beyond(updates, {name: allowed(name, _DRIFT) for name in updates})):
            self._odd_update = self._explain(number, "update", odd, len(updates), "The gradients are")
        for name, pair in updates.items():
            self._moved_apart[name] += pair.distance
        self._first_unseen += number == self._first_unseen
        self._last_seen = number
        self._result.fingerprinted_steps += 1
        return None

    def _drift(self, name: str, weight: Pair, number: int, tolerance: float) -> float:
        """Where steps have gone unseen, a weight that started from 0 may be all drift."""
        unseen = 0.0 if number == self._first_unseen else 4 * math.sqrt(tolerance) * weight.size
        return self._of_weight * weight.size + 2 * self._moved_apart[name] + unseen

    def _explain(self, number: int, kind: str, off: Mapping[str, Pair], total: int, same: str) -> Divergence:
        factor = _factor_between(off)
        text = f"{same} the same, but the {kind} differs in {len(off)} of {total} tensors. "
        how = f"B's is {self._times(factor)} A's." if factor else _pattern(off.values())
        return Divergence(number, kind, text + how, list(off), factor)

    def _times(self, factor: float) -> str:
        counts = {run[key]: name for key, name in _KNOWN_FACTORS.items() for run in self._runs if run[key] > 1}
        fits = (
            f"{factor:.3g} times ({'1 / ' if factor < 1 else ''}{name})"
            for count, name in counts.items()
            if factor > 0 and math.isclose(max(factor, 1 / factor), count, rel_tol=0.03)
        )
        return next(fits, f"{factor:.3g} times")


def _ratio(ours: float | None, theirs: float | None, tolerance: float, least: float = 1e-12) -> float | None:
    """Returns None if they are close, or if one is unknown."""
    if ours is None or theirs is None or math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=least):
        return None
    return theirs / ours if ours else math.inf


def _learning_rate_divergence(number: int, ours: Record, theirs: Record) -> Divergence | None:
    if _ratio(ours["rate"], theirs["rate"], _SETTING_TOLERANCE) is None:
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
