"""Checks that each rank computes with the weights that the ranks' own parts make up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...compat import gathering, parallel
from ...compat.hooks import Hooks
from ...compat.optimizers.adapter import full_size
from ...fingerprint.layout import Layout
from ...run_info import Family, Symptom
from ...step import Phase, Step
from ...utils.naming import grouped
from ...utils.types import Tensor
from ..audited_step import AuditedStep
from ..capture.gathers import PASSES, Gathers
from ..capture.weight_readings import Reading, WeightReadings
from ..record import AuditRecord, AuditReport, Discrepancy
from .base import Check

_AT_START = -1  # The other moments number the passes of the micro-batches.
_NONE = -(2**30)
_NO_PART = (0, 0, 0, 0)


class _Marks(NamedTuple):
    """One rank's verdict on one weight. The ranks pool these by their maximum, so a minimum travels negated."""

    unreadable: int = 0
    edited: int = 0
    minus_moment: int = _NONE
    minus_rank: int = _NONE
    rank: int = _NONE
    minus_owner: int = _NONE  # This rank's own part is wrong in its whole weight.
    owner: int = _NONE


class ForwardCheck(Check):
    """The weights check holds each rank's part against its master weights, and this one the whole against the parts.

    It reads the whole weights as the build, a load or the step before has left them. It reads them again at each of
    ZeRO-3's gathers, or else before the step. The two sets are judged apart, as a script may edit the model in between.
    """

    name = "forward"
    _turn = 0  # The ranks have all read so many micro-batches.

    def reset(self) -> None:
        self._names: dict[Tensor, str] = {}
        self._readings: list[WeightReadings] = []
        self._gathers: Gathers | None = None

    def inner_hooks(self, audited: AuditedStep | None) -> Hooks:
        return self._gathers.hooks() if self._gathers else ()

    def prepare(self, audited: AuditedStep) -> None:
        step = self.adapter.step  # A skipped step gathers nothing, and so leaves a script's writes in place.
        self._begin(audited, audited.is_first or (step.phase is Phase.RECORDED and not step.skipped), audited.is_first)

    def after_load(self, audited: AuditedStep | None, record: AuditRecord | None) -> None:
        if audited is not None:
            self._begin(audited, is_fresh=record is not None, is_loaded=record is not None)
            self.host.renew_hooks()

    def _begin(self, audited: AuditedStep, is_fresh: bool, is_loaded: bool) -> None:
        adapter = self.adapter
        if not adapter.partitioned or self._is_quantised():
            return
        self._names, at_start, later = audited.names, WeightReadings(adapter), WeightReadings(adapter)
        if adapter.family is Family.ZERO3:
            self._names = {param: name for param, name in self.host.names().items() if gathering.is_partitioned(param)}
            renewed = self._names if is_loaded else audited.names if is_fresh else ()
            copies = set(filter(gathering.has_hpz_copy, renewed))
            self._gathers = Gathers(self.host, audited.window, self._names, copies, self._turn)
            later = self._gathers.readings
        for param in filter(gathering.is_gathered, self._names):
            at_start.read(param, _AT_START, is_fresh)
        self._readings = [at_start, later]

    def before_step(self, audited: AuditedStep) -> None:
        for param in () if self._gathers else self._names:
            self._readings[-1].read(param, 0, is_fresh=False)

    def _is_quantised(self) -> bool:
        return self.host.run.quantizes_weights or self.adapter.engine.quantizes_after_step

    def judge(self, audited: AuditedStep, step: Step, report: AuditReport) -> None:
        if not self.adapter.partitioned:
            return
        report.checks.append(self.name)
        if self._is_quantised():
            report.not_judged[self.name] = "DeepSpeed quantises the weights"
            return
        layout = Layout(self.adapter.engine, self._names)
        if self._gathers:
            layout.require_same_rows(self.host.exchange)
            self._turn += min(audited.window.backwards, self._gathers.micro_batches)
        rows = list(zip(layout.names * len(self._readings), self._pooled_marks(layout)))
        wrong = [(name, marks) for name, marks in rows if marks.rank != _NONE and not marks.edited]
        if wrong:
            report.faults.append(self._describe(wrong))
        elif edited := dict.fromkeys(name for name, marks in rows if marks.edited):
            report.not_judged[self.name] = f"the script changes weights itself: {grouped(edited)}"
        elif layout.left_out or any(marks.unreadable for _, marks in rows):
            report.not_judged[self.name] = "some weights are on disk, quantised, or not seen on every rank"
        elif self._gathers and self._gathers.has_missed_forwards:
            report.not_judged[self.name] = "some forwards are compiled, or bypass ZeRO-3's hooks"
        elif self._gathers and self._gathers.shares > 1:
            report.extent[self.name] = f"1 in {self._gathers.shares} weights of a micro-batch, in turns"
        elif self._gathers and self._gathers.micro_batches < audited.window.backwards:
            report.extent[self.name] = f"in the first {self._gathers.micro_batches} micro-batches"

    def _pooled_marks(self, layout: Layout) -> list[_Marks]:
        """Return the layout's rows once for each set of readings."""
        count, parts = len(layout.params), [each.parts() for each in self._readings]
        own = [[0, *_NO_PART]] * (count * len(parts))
        for index, readings in enumerate(self._readings):
            for param in parts[index].keys() & layout.row_of:
                own[index * count + layout.row_of[param]] = [readings.length_of_part(param), *parts[index][param][0]]
        joined, marks = self.host.exchange(parallel.sum_over_replicas, own), [_Marks()] * len(own)
        for index, readings in enumerate(self._readings):
            wholes = readings.wholes()
            for param in {*wholes, *readings.unreadable} & layout.row_of.keys():
                row = index * count + layout.row_of[param]
                length, *wanted = joined[row]
                if param in readings.unreadable or length != full_size(param):
                    marks[row] = _Marks(unreadable=1)
                else:
                    marks[row] = self._compare(param, wholes[param], parts[index].get(param, [_NO_PART]), wanted)
        return [_Marks(*row) for row in self.host.exchange(parallel.max_over_replicas, marks)]

    def _compare(
        self, param: Tensor, wholes: Sequence[Reading], parts: Sequence[Sequence[int]], wanted: Sequence[int]
    ) -> _Marks:
        # The totals have wrapped around, and leave out the signs. So do the samples if a gather turns -0.0 into 0.0.
        unsigned = 2 ** (8 * param.element_size() - 1)
        modulus = unsigned if self.adapter.engine.gathers_by_all_reduce else 2**64

        def sums(total: int, sample: int) -> tuple[int, int]:
            return total % unsigned, sample % modulus

        seen, right = [sums(each.total, each.sample) for each in wholes], (sums(*wanted[:2]), sums(*wanted[2:]))
        wrong = [each for each, now in zip(wholes, seen) if now not in right]
        # Only the script changes a part in mid-step, or a whole weight other than by a gather.
        changed = (each for each, now, last in zip(wholes, seen, [None, *seen]) if now not in (*right, last))
        if any(each != parts[0] for each in parts) or not all(each.is_fresh for each in changed):
            return _Marks(edited=1)
        if not wrong:
            return _Marks()
        rank, own = parallel.own_rank(), {sample % modulus for sample in parts[0][1::2]}
        is_owner = any(each.own_sample is not None and each.own_sample % modulus not in own for each in wrong)
        return _Marks(0, 0, -wrong[0].moment, -rank, rank, *((-rank, rank) if is_owner else ()))

    def _describe(self, wrong: Sequence[tuple[str, _Marks]]) -> Discrepancy:
        names = list(dict.fromkeys(name for name, _ in wrong))
        marks = _Marks(*map(max, zip(*(marks for _, marks in wrong))))
        index, kind = divmod(moment := -marks.minus_moment, len(PASSES))
        when = "at the start of the step" if moment == _AT_START else f"in {PASSES[kind]} of micro-batch {index + 1}"
        ranks = _name_ranks(-marks.minus_rank, marks.rank)
        headline = f"{ranks} computed with other weights than the master weights, first {when}: {grouped(names)}."
        explanation = "They were gathered wrongly, or from an old copy."
        if marks.owner != _NONE:
            explanation += f" They are wrong in the part kept by {_name_ranks(-marks.minus_owner, marks.owner)}."
        return Discrepancy(self.name, Symptom.GATHER, names, headline, explanation, math.inf)


def _name_ranks(lowest: int, highest: int) -> str:
    """Only these two are known, since a list of the ranks would be a message that grows with them."""
    if highest - lowest > 1:
        return f"rank {lowest}, rank {highest} and perhaps those between"
    return f"rank {lowest}" if lowest == highest else f"rank {lowest} and rank {highest}"
