"""Compares what the ranks hold after each step with what the reference expects."""

import hashlib
import math

import torch

from ..harness.outcome import Outcome, Problem
from . import model
from .case import Case
from .closed_form import is_off_by
from .reference import ExpectedStep, Reference, Weights
from .trainee import Pieces, Snapshot

_FP32_ROUNDING = 2.0**-22  # The weights' own rounding, relative to their norm, does not count as an error.


class Judge:
    """Follows a run on the first rank, and collects in `outcome` each way in which it leaves the reference.

    Call a `see_` method after each event of the run, in order.
    """

    def __init__(self, case: Case, device: str, check_norm: bool) -> None:
        self.case, self.check_norm = case, check_norm
        self.reference = Reference(case, device)
        self.outcome = Outcome()
        self.weights: Weights = {name: master.flatten().clone() for name, master in self.reference.masters.items()}
        self._skips = 0
        self._moment = ""

    def see_edit(self) -> None:
        if self.case.edit != "set":
            return
        for name, weight in self.weights.items():
            edited = (rounded := self._rounded(weight)).clone()
            model.edit(name, edited)
            weight.copy_(weight.where(edited == rounded, edited))

    def see_resume(self, case: Case, snapshots: list[Snapshot]) -> None:
        self.case = self.reference.case = case
        if case.load == "weights":
            self.reference.start_optimizer(self.reference.scheduler.last_epoch)
        elif case.load == "module":
            self._skips = 0
            self.reference.start_optimizer()
        self.see_no_change("resume", snapshots, may_round=case.load in ("weights", "module"))

    def _rounded(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(model.DTYPES[self.case.precision]).float()

    def see_no_change(self, moment: str, snapshots: list[Snapshot], may_round: bool = False) -> None:
        self._moment = moment
        before, after = self.weights, self._assemble(snapshots)
        seen = self._rounded if may_round else torch.Tensor.float
        if moved := [name for name in before if not torch.equal(seen(before[name]), seen(after[name]))]:
            change = max(float((after[name] - before[name]).abs().max()) for name in moved)
            self._problem("update", f"{moved[0]} moved by {change:.3g}")
        self.weights = after

    def see_step(self, index: int, snapshots: list[Snapshot]) -> None:
        self._moment = f"step {index + 1}"
        before, after = self.weights, self._assemble(snapshots)
        self.weights = after
        if not all(weight.isfinite().all() for weight in before.values()):
            return
        expected = self.reference.step(index, before)
        self._skips += expected.skipped
        self._compare_weights(before, after, expected)
        for rank, snapshot in enumerate(snapshots):
            self._compare_bookkeeping(rank, snapshot, expected)
            if self.check_norm:
                self._compare_norms(rank, snapshot, expected)
        content = b"".join(weight.numpy().tobytes() for weight in after.values())
        self.outcome.digest = hashlib.sha256(self.outcome.digest.encode() + content).hexdigest()

    def _problem(self, kind: str, text: str) -> None:
        self.outcome.problems.append(Problem(kind, f"{self._moment}: {text}"))

    def _assemble(self, snapshots: list[Snapshot]) -> Weights:
        """Joins the ranks' master weights. A parameter without any gets the model's own weights."""
        whole = {}
        for name, template in self.weights.items():
            weight = self._joined(name, template, [each.weights for each in snapshots])
            whole[name] = self._joined(name, weight, [each.masters for each in snapshots])
            if not _same(self._rounded(whole[name]), weight):
                self._problem("ranks", f"{name} differs from its master weights")
        return whole

    def _joined(self, name: str, fallback: torch.Tensor, by_rank: list[Pieces]) -> torch.Tensor:
        pieces = [(each[name][0], torch.from_numpy(each[name][1])) for each in by_rank if name in each]
        whole = fallback.clone()
        for start, part in pieces:
            whole[start : start + len(part)] = part
        if not all(_same(whole[start : start + len(part)], part) for start, part in pieces):
            self._problem("ranks", f"the ranks disagree on {name}")
        return whole

    def _compare_weights(self, before: Weights, after: Weights, expected: ExpectedStep) -> None:
        worst, culprit = 0.0, ""
        for name, weight in after.items():
            update, wanted = weight - before[name], expected.weights[name] - before[name]
            if not weight.isfinite().all():
                return self._problem("update", f"{name} is not finite")
            if expected.skipped or name in expected.idle:
                if update.any():
                    why = "in a step that should be skipped" if expected.skipped else "without a gradient"
                    return self._problem("update", f"{name} moved by {float(update.abs().max()):.3g} {why}")
                continue
            excess = float((update - wanted).norm()) - _FP32_ROUNDING * float(weight.norm())
            error = excess / (max(float(wanted.norm()), expected.error_scale[name]) or float(update.norm()) or 1)
            if error > worst:
                worst, culprit = error, f"the update of {name} {is_off_by(error, update, wanted)}"
        self.outcome.worst_error = max(self.outcome.worst_error, worst)
        if worst > self.case.tolerance:
            self._problem("update", culprit)

    def _compare_bookkeeping(self, rank: int, snapshot: Snapshot, expected: ExpectedStep) -> None:
        counters = {
            "was_step_applied()": (snapshot.applied, not expected.skipped),
            "skipped_steps": (snapshot.skipped_steps, self._skips),
            "the scheduler's step": (snapshot.scheduler_steps, expected.scheduler_steps),
        }
        wrong = [f"{name} is {seen}, expected {right}" for name, (seen, right) in counters.items() if seen != right]
        if wrong:
            self._problem("skip", f"on rank {rank}, {'; '.join(wrong)}")

    def _compare_norms(self, rank: int, snapshot: Snapshot, expected: ExpectedStep) -> None:
        reported = [("norm", snapshot.norm, expected.norm_post_clip)]
        if snapshot.record is not None:
            reported.append(("pre-clip norm", snapshot.record.grad_norm_pre_clip, expected.norm_pre_clip))
        for label, value, wanted in reported:
            number = math.nan if value is None else value
            if expected.skipped:
                right = value is not None and not math.isfinite(number)
            else:
                right = math.isclose(number, wanted, rel_tol=self.case.tolerance)
            if not right:
                shown = None if value is None else round(value, 5)
                self._problem(label, f"rank {rank} reports {label} {shown}, expected {wanted:.4g}")


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(torch.allclose(one, other, rtol=0, atol=0, equal_nan=True))
