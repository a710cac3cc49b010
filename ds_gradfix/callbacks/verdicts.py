"""Counts what a run has found, skipped and repaired, for the dashboards and for a summary at its end."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from multiprocessing.util import Finalize

from .. import messages
from ..audit import AuditRecord
from ..compat.hooks import Hooks, points
from ..step import History, Listener, Phase, Step
from ..terminal import NEXT_LINE
from .auditor import Audit
from .base import Callback


def _sum_up(title: str, history: History, findings: Mapping[str, int], repairs: Mapping[str, int]) -> None:
    """Its arguments live as long as the process, so none may lead to the engine."""
    parts = {
        "Audit findings": [f"{kind} (first in step {step:,})" for kind, step in findings.items()],
        "Skipped steps": [f"{count:,} {reason}" for reason, count in history.skips.items()],
        "Spikes": [f"{history.spikes:,}"] if history.spikes else [],
        "Repairs that made a difference": list(repairs),
    }
    if lines := [f"{name}: {', '.join(items)}." for name, items in parts.items() if items]:
        messages.say(logging.INFO, NEXT_LINE.join([title, *lines]))


class Verdicts(Callback):
    """Makes no collective. The first rank sums up when its process ends."""

    subject = "The summary of the run"
    changed_by: tuple[str, ...] = ()  # These patches have made a difference since the step before the latest.

    def start(self) -> None:
        self._findings: dict[str, int] = {}  # Each check has the step of its first finding.
        self._repairs, self._at_last_step, self._finding_count = dict[str, int](), Counter[str](), 0
        if Audit.is_wanted(self.settings):
            self.sibling(Audit).subscribers.append(lambda record: self.run_local(self._note_audit, record))
        if messages.is_first_rank():
            facts = self.adapter.engine.signed("Summary of the run:"), self.adapter.history
            # Unlike atexit, this also runs in a forked rank, and never in a process that the rank forks.
            Finalize(None, _sum_up, (*facts, self._findings, self._repairs), exitpriority=0)

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.RECORDED: lambda step: self.run_local(self._note_step, step)}

    def outer_hooks(self) -> Hooks:
        """A repair may act in the save after the last step."""
        note = self.observing_result(lambda *_: self._repairs.update(self.host.times_acted()))
        return [points.SAVE_CHECKPOINT.on(note)]

    def _note_step(self, step: Step) -> None:
        counts = Counter(self.host.times_acted())
        self.changed_by, self._at_last_step = tuple(counts - self._at_last_step), counts
        if self.changed_by:
            self._repairs.update(counts)
            self.adapter.engine.write_to_monitors(self.adapter.history.add_repairs(self.changed_by))

    def _note_audit(self, record: AuditRecord) -> None:
        self._finding_count += len(record.findings)
        for finding in record.findings:
            self._findings.setdefault(finding.kind, record.step)
        counts = {"findings": self._finding_count, "passed": len(record.passed), "not_judged": len(record.not_judged)}
        values = {f"audit_{key}": float(count) for key, count in counts.items()}
        if record.error is not None and math.isfinite(record.error):
            values["audit_error"] = record.error
        self.adapter.history.uncharted.update(values)
        self.adapter.engine.write_to_monitors(values)
