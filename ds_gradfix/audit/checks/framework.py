"""The framework link: each step that Trainer or accelerate takes is one update of the engine's.

It counts on the host, alike on all ranks. So it runs in every step, as an epoch's end is rarely an audited one.
"""

from __future__ import annotations

from typing import NamedTuple

from ...compat.optimizers.adapter import OptimizerAdapter
from ...run_info import Symptom
from ..record import AuditReport, Discrepancy

LINK = "framework"


class _Mark(NamedTuple):
    """Taken as a micro-batch begins."""

    updates: int
    frameworks_steps: int | None
    window_ends: bool


class FrameworkLink:
    def __init__(self, adapter: OptimizerAdapter) -> None:
        self.adapter = adapter
        self._mark: _Mark | None = None
        self._has_backward = False

    def see_backward(self) -> None:
        self._has_backward = True

    def forget(self) -> None:
        """A load moves both counts."""
        self._mark = None

    def judge_micro_batch(self, another_follows: bool) -> Discrepancy | None:
        """The one before. Some loops leave a batch out, and would then take no step under DDP either."""
        engine, training_loop = self.adapter.engine, self.adapter.training_loop
        assert training_loop is not None
        mark, had_backward, ends = self._mark, self._has_backward, training_loop.window_ends(engine)
        self._mark = (
            _Mark(engine.steps_taken, training_loop.steps_taken, ends) if another_follows and ends is not None else None
        )
        self._has_backward = False
        if mark is None or not had_backward:
            return None
        taken, counted = engine.steps_taken - mark.updates, training_loop.steps_taken
        meant = int(mark.window_ends) if counted is None else counted - (mark.frameworks_steps or 0)
        if taken == meant or meant not in (0, 1):
            return None
        name = training_loop.facts.name
        if taken < meant:
            headline = f"{name} has taken a step, but DeepSpeed has made no update."
            explanation = "That window's gradients will go into a later update, and the schedule is running ahead."
        else:
            updates = "an update" if taken == 1 else f"{taken} updates"
            headline = f"DeepSpeed has made {updates} where {name} has taken {'one step' if meant else 'no step'}."
            explanation = "Under DDP, those backwards would have been added up."
        asked, given = training_loop.accumulation_steps, engine.accumulation_steps
        counts = f"{name} accumulates {asked} micro-batches, and DeepSpeed {given}."
        return Discrepancy(LINK, Symptom.STEPS, [], headline, f"{explanation} {counts}")

    def report(self) -> AuditReport:
        """For an audited step."""
        if self.adapter.training_loop is None:
            return AuditReport()
        unseen = {LINK: "the loop does not tell accelerate where DeepSpeed's windows end"}
        return AuditReport([LINK], not_judged=unseen if self._mark is None else {})
