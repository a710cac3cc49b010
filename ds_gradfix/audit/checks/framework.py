"""Checks that each step of Trainer's or accelerate's is one update of the engine's."""

from __future__ import annotations

from typing import NamedTuple

from ...compat.hooks import Call, Hooks, points
from ...compat.optimizers.adapter import OptimizerAdapter
from ...run_info import Symptom
from ...step import Step
from ..audited_step import AuditedStep
from ..record import AuditRecord, AuditReport, Discrepancy
from .base import Check


class _Counts(NamedTuple):
    """The counts as a micro-batch begins."""

    backwards: int
    updates: int
    frameworks_steps: int | None
    window_ends: bool
    steps_asked: int


class FrameworkCheck(Check):
    """It only counts on the host, alike on all ranks. So it runs in every step: an epoch's last is rarely audited."""

    name = "framework"
    _counts: _Counts | None = None

    def outer_hooks(self, audited: AuditedStep | None) -> Hooks:
        return [points.MICRO_BATCH.on(self._before_micro_batch), points.LOOP_END.on(self._after_loop)]

    def _before_micro_batch(self, call: Call, adapter: OptimizerAdapter) -> object:
        self.host.report_now(self.host.run_local(self._judge_last_micro_batch, another_follows=True))
        return call.proceed()

    def _after_loop(self, call: Call, adapter: OptimizerAdapter) -> object:
        self.host.report_now(self.host.run_local(self._judge_last_micro_batch, another_follows=False))
        return call.proceed()

    def _judge_last_micro_batch(self, another_follows: bool) -> Discrepancy | None:
        engine, loop, backwards = self.adapter.engine, self.adapter.training_loop, self.host.backward_count
        assert loop is not None
        before, counted, ends = self._counts, loop.steps_taken, loop.window_ends(engine)
        self._counts = None
        if another_follows and ends is not None:
            self._counts = _Counts(backwards, self.adapter.steps_taken, counted, ends, loop.steps_asked)
        # Some loops leave a batch out, and would then take no step under DDP either.
        if before is None or backwards == before.backwards:
            return None
        taken = self.adapter.steps_taken - before.updates
        meant = int(before.window_ends) if counted is None else counted - (before.frameworks_steps or 0)
        is_asked_for = 0 < taken == loop.steps_asked - before.steps_asked
        if taken == meant or meant not in (0, 1) or is_asked_for:
            return None
        name = loop.facts.name
        if taken < meant:
            headline = f"{name} has taken a step, but DeepSpeed has made no update."
            explanation = "That window's gradients will go into a later update, and the schedule is running ahead."
        else:
            updates = "an update" if taken == 1 else f"{taken} updates"
            headline = f"DeepSpeed has made {updates} where {name} has taken {'one step' if meant else 'no step'}."
            explanation = "Under DDP, those backwards would have been added up."
        counts = (
            f"{name} accumulates {loop.accumulation_steps} micro-batches, and DeepSpeed {engine.accumulation_steps}."
        )
        return Discrepancy(self.name, Symptom.STEPS, [], headline, f"{explanation} {counts}")

    def judge(self, audited: AuditedStep, step: Step, report: AuditReport) -> None:
        if self.adapter.training_loop is not None:
            report.checks.append(self.name)
            if self._counts is None:
                report.not_judged[self.name] = "the loop does not tell accelerate where DeepSpeed's windows end"

    def after_load(self, audited: AuditedStep | None, record: AuditRecord | None) -> None:
        self._counts = None  # A load moves both counts of steps.
