"""Counts what a run has found, skipped and repaired, for the dashboards and for a summary at its end."""

from __future__ import annotations

import logging
import math
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.util import Finalize

from .. import messages
from ..audit import AuditRecord
from ..compat.hooks import Hooks, points
from ..step import Listener, Phase, Step
from ..terminal import NEXT_LINE
from .auditor import Audit
from .base import Callback


@dataclass
class _Totals:
    """It holds only plain data, since it lives as long as the process."""

    title: str = ""
    findings: dict[str, int] = field(default_factory=dict)  # Each check has the step of its first finding.
    skipped: Counter[str] = field(default_factory=Counter)
    spikes: int = 0
    times_acted: Mapping[str, int] = field(default_factory=dict)
    said: list[str] = field(default_factory=list)

    def say(self) -> None:
        parts = {
            "Audit findings": [f"{kind} (first in step {step:,})" for kind, step in self.findings.items()],
            "Skipped steps": [f"{count:,} {reason}" for reason, count in self.skipped.items()],
            "Spikes": [f"{self.spikes:,}"] if self.spikes else [],
            "Repairs that made a difference": list(self.times_acted),
        }
        lines = [f"{title}: {', '.join(items)}." for title, items in parts.items() if items]
        if lines != self.said:
            self.said = lines
            messages.say(logging.INFO, NEXT_LINE.join([self.title, *lines]))


def _say_at_exit(totals: _Totals, callback: Callable[[], Verdicts | None]) -> None:
    if (alive := callback()) is not None:  # A repair may have acted since the last step, as in a save.
        totals.times_acted = alive.host.times_acted()
    totals.say()


class Verdicts(Callback):
    """Makes no collective. The first rank sums up when Trainer has finished, or else when its process ends."""

    subject = "The summary of the run"
    changed_by: tuple[str, ...] = ()  # These patches have made a difference in the latest step.

    def start(self) -> None:
        # The process group may be gone by the end.
        self._totals, self._is_first, self._finding_count = _Totals(), messages.is_first_rank(), 0
        self._totals.title = self.adapter.engine.signed("Summary of the run:")
        if Audit.is_wanted(self.settings):
            self.sibling(Audit).subscribers.append(lambda record: self.run_local(self._note_audit, record))
        if self._is_first:
            # Unlike atexit, this also runs in a forked rank, and never in a process that the rank forks.
            Finalize(None, _say_at_exit, (self._totals, weakref.ref(self)), exitpriority=0)

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.RECORDED: lambda step: self.run_local(self._note_step, step)}

    def outer_hooks(self) -> Hooks:
        return [points.LOOP_END.on(self.observing_result(self._sum_up))]

    def _sum_up(self, *_: object) -> None:
        if self._is_first:
            _say_at_exit(self._totals, lambda: self)

    def _note_step(self, step: Step) -> None:
        totals, history, counts = self._totals, self.adapter.history, self.host.times_acted()
        self.changed_by = tuple(name for name in counts if counts[name] > totals.times_acted.get(name, 0))
        totals.times_acted, totals.spikes = counts, history.spikes
        if step.skip_reason is not None:
            totals.skipped[step.skip_reason] += 1
        if self.changed_by:
            self.adapter.engine.write_to_monitors(history.add_repairs(self.changed_by))

    def _note_audit(self, record: AuditRecord) -> None:
        self._finding_count += len(record.findings)
        for finding in record.findings:
            self._totals.findings.setdefault(finding.kind, record.step)
        values: dict[str, float] = {
            "audit_findings": self._finding_count,
            "audit_passed": len(record.passed),
            "audit_not_judged": len(record.not_judged),
        }
        if record.error is not None and math.isfinite(record.error):
            values["audit_error"] = record.error
        self.adapter.history.uncharted.update(values)
        self.adapter.engine.write_to_monitors(values)
