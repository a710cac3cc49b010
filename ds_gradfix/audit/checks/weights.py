"""Checks that the model's weights are the master weights, rounded: after a load, before a step, and after it."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping

from ...compat import gradient_path
from ...compat.hooks.calls import InnerStep
from ...compat.optimizers import master_weights
from ...compat.optimizers.adapter import MasterSlice
from ...fingerprint.compare import compare
from ...fingerprint.layout import all_reduce_tables, host_vector
from ...fingerprint.sketch import Readings, can_read, fingerprint, plain
from ...run_info import Symptom
from ...step import Step
from ...utils.lazy import torch
from ...utils.naming import grouped
from ...utils.rounding import side_by_side
from ...utils.tensors import checksum, differs_once_rounded
from ...utils.types import Dtype, Tensor
from ..audited_step import AuditedStep
from ..record import AuditRecord, AuditReport, Discrepancy, percent
from .base import Check
from .resume import ResumeCheck

# The weight-edits patch has numbers like these. They are kept apart, so that this check can catch it.
_SLACK = 2  # In epsilons. Adding something and taking it off again can leave this much, as in SAM.
_USUAL_WEIGHT = 0.01  # A nudge to a weight near 0 may be this large.
_SUMMATION = 1e-5  # This is the fingerprints' own error.

_AFTER_LOAD = "The step has put the old master weights in place of the loaded ones. Load before deepspeed.initialize()."
_BEFORE_STEP = "They were changed after deepspeed.initialize(), and the step has undone that. Change them before it."
_OCCASIONS = (
    (Symptom.RESUME, "after the load", _AFTER_LOAD),
    (Symptom.EDIT, "before the step", _BEFORE_STEP),
    (Symptom.UPDATE, "after the step", "The update has not reached the model."),
)


class WeightsCheck(Check):
    """Each rank looks at the part that it updates. The replicas check covers the rest."""

    name = "weights"

    def reset(self) -> None:
        self._unreadable: set[Tensor] = set()
        self._checksums = self._stale = Readings()
        self._written: set[Tensor] = set()
        self._of_copies = Readings()  # These are checksums of ZeRO-3's persistent copies.
        self._edited_copies: dict[Tensor, Tensor] = {}
        self._undone: list[tuple[Tensor, Tensor]] = []

    def before_load(self) -> None:
        self._masters_before_load = self._master_checksums()

    def after_load(self, audited: AuditedStep | None, record: AuditRecord | None) -> None:
        """A checkpoint may hold weights unlike its master weights, such as an average. So only unloaded ones count."""
        if audited is not None and not (record and ResumeCheck.name in record.passed):
            before, now = self._masters_before_load, self._master_checksums()
            self._stale = Readings(self._differences({param for param in now if now[param] == before.get(param)}))

    def prepare(self, audited: AuditedStep) -> None:
        self._checksums = self._weight_checksums()
        self._of_copies = _checksums_of(self._copies())

    def before_step(self, audited: AuditedStep) -> None:
        """ZeRO-3's step drops its persistent copies, along with what the script has written to them."""
        copies = self._copies()
        before, now = self._of_copies.numbers(), _checksums_of(copies).numbers()
        changed = {param for param in now if now[param] != before.get(param, now[param])}
        # After safe_set_full_fp32_param, a new gather changes the copy too.
        self._edited_copies = {param: copies[param] for param in changed - master_weights.set_by_script(self.adapter)}

    def _copies(self) -> dict[Tensor, Tensor]:
        """A quantized gather may change a copy by itself."""
        copies = {} if self.host.run.quantizes_weights else self.adapter.gathered_weights()
        return {param: whole for param, whole in copies.items() if can_read(whole)}

    def on_final_gradients(self, audited: AuditedStep) -> None:
        """Only edited weights count. A script that writes to the master weights alone loses nothing."""
        before, now = self._checksums.numbers(), self._weight_checksums().numbers()
        self._written = {param for param in now if now[param] != before.get(param)} | self._edited_copies.keys()

    def before_inner_step(self, audited: AuditedStep, call: InnerStep) -> None:
        """A patch has by now carried any edit over to the master weights that are about to be stepped."""
        stepped = self.adapter.learning_rates()
        due = {piece.param for piece in self._pieces() if piece.master in stepped} & self._written
        self._written -= due
        self._undone += self._differences(due, excuse_rounding=True)
        self._edited_copies = {param: whole for param, whole in self._edited_copies.items() if param not in due}

    def judge(self, audited: AuditedStep, step: Step, report: AuditReport) -> None:
        adapter, layout, self._edited_copies = self.adapter, audited.layout, {}
        readings = (self._stale, Readings(self._undone), Readings(self._differences()))
        own = [layout.table(2, each.read()) for each in readings]
        *tables, unreadable = all_reduce_tables(self.host.exchange, *own, layout.marks(self._unreadable))
        if adapter.partitioned or any(piece.master is not piece.param for piece in adapter.master_slices):
            report.checks.append(self.name)
        if adapter.engine.quantizes_after_step:
            report.not_judged[self.name] = "DeepSpeed quantises the weights after each step"
            return
        if unreadable.any():
            report.not_judged[self.name] = (
                "some weights or master weights are on disk, or of a type that cannot be read"
            )
        for table, (symptom, when, explanation) in zip(tables, _OCCASIONS):
            off = table[:, 0] > 0
            if off.any() and symptom is Symptom.UPDATE and gradient_path.runs_script_after_update(adapter):
                report.not_judged[self.name] = "the script's own code runs after the update, and may write to them"
            elif off.any():
                names, error = layout.names_where(off), float((table[off, 0] / table[off, 1]).max().sqrt())
                extent = f", by up to {percent(error)}" if error < 100 else ""
                headline = f"{when}, these weights differ from their master weights{extent}: {grouped(names)}."
                size = math.inf if symptom is Symptom.UPDATE else 0.0  # The script may mean an edit to be undone.
                report.faults.append(Discrepancy(self.name, symptom, names, headline, explanation, size))

    def _pieces(self) -> Iterator[MasterSlice]:
        return (piece for piece in self.adapter.master_slices if piece.master is not piece.param and piece.length)

    def _pieces_and_weights(self) -> Iterator[tuple[MasterSlice, Tensor]]:
        for piece in self._pieces():
            whole = self._edited_copies.get(piece.param)
            weight = self.adapter.weight_of(piece) if whole is None else piece.cut_from(whole)
            if weight is None or not can_read(weight := plain(weight)) or self.adapter.is_on_disk(piece):
                self._unreadable.add(piece.param)
            else:
                yield piece, weight

    def _weight_checksums(self) -> Readings:
        return Readings((piece.param, checksum(weight)) for piece, weight in self._pieces_and_weights())

    def _master_checksums(self) -> dict[Tensor, int]:
        readable = (each for each in self._pieces() if not self.adapter.is_on_disk(each) and can_read(each.master))
        return Readings((each.param, checksum(each.of(each.master))) for each in readable).numbers()

    def _differences(
        self, among: Container[Tensor] | None = None, excuse_rounding: bool = False
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each parameter that differs, with the squared distance and the master weight's squared norm."""
        pairs = [(piece, it) for piece, it in self._pieces_and_weights() if among is None or piece.param in among]
        differs = Readings(
            (piece.param, differs_once_rounded(piece.of(piece.master), it)) for piece, it in pairs
        ).numbers()
        limits = torch.finfo(torch.float32)  # The tables travel in fp32.
        for piece, weight in pairs:
            if not differs[piece.param]:
                continue
            master = piece.of(piece.master)
            if excuse_rounding and _is_rounded_by_gather(weight, master, self.adapter.gathered_dtype(piece.param)):
                continue
            pair = compare(fingerprint(master).tolist(), fingerprint(weight).tolist())
            square = 1.0 if math.isnan(pair.distance) else min(max(pair.distance**2, limits.tiny), limits.max)
            if not (excuse_rounding and square <= _left_by_undoing(weight, pair.one) ** 2):
                yield piece.param, host_vector([square, pair.one**2])


def _checksums_of(tensors: Mapping[Tensor, Tensor]) -> Readings:
    return Readings((param, checksum(each)) for param, each in tensors.items())


def _left_by_undoing(weight: Tensor, norm: float) -> float:
    """Return the distance that rounding can leave when a script adds something and takes it off again."""
    slack = max(_SLACK * torch.finfo(weight.dtype).eps, _SUMMATION)
    return slack * max(norm, math.sqrt(weight.numel()) * _USUAL_WEIGHT)


def _is_rounded_by_gather(weight: Tensor, master: Tensor, gathered: Dtype) -> bool:
    """Whether each element is its master's, either as it is or after a gather in another dtype."""
    if gathered == weight.dtype:
        return False
    slack = _SLACK * torch.finfo(weight.dtype).eps

    def is_near(actual: Tensor, wanted: Tensor) -> Tensor:
        return torch.isclose(actual, wanted.to(actual.dtype), slack, slack * _USUAL_WEIGHT, equal_nan=True)

    chunks = ((actual, exact.to(actual.dtype)) for exact, actual in side_by_side(master, weight))
    return all((is_near(actual, exact) | is_near(actual, exact.to(gathered))).all() for actual, exact in chunks)
