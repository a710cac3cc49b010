"""Sums a journal up: what happened, and did the plugin change anything?"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..patches import remark_on_crashes
from ..terminal import NEXT_LINE
from .format import Record
from .reader import JobJournal, Journal, counted, name_run

_SHOWN = 3


@dataclass
class Summary:
    """Its fields are the keys of `report --json`."""

    path: str
    run: str
    steps: int = 0
    first_step: int | None = None
    last_step: int | None = None
    resumed_at: list[int] = field(default_factory=list)
    repeated_steps: int = 0  # A later start or resume has replaced these, and they are counted nowhere else.
    is_torn: bool = False
    is_mixed: bool = False  # Another job wrote to the file at the same time, and single records may belong to it.
    skipped: dict[str, int] = field(default_factory=Counter)  # They are counted by reason.
    first_skipped: list[int] = field(default_factory=list)
    clipped: int = 0
    clip_limit: float = 0.0
    spikes: int = 0
    largest_spikes: list[tuple[float, int]] = field(default_factory=list)  # Each has its size and its step.
    audits: int = 0
    audits_with_findings: int = 0
    findings: list[str] = field(default_factory=list)  # It holds the first of each kind.
    not_judged: list[str] = field(default_factory=list)
    repairs: dict[str, int] = field(default_factory=Counter)  # It counts the steps that each patch changed.
    precautions: list[str] = field(default_factory=list)
    unrepaired: list[str] = field(default_factory=list)
    warnings: int = 0
    incidents: list[Record] = field(default_factory=list)  # It holds the first few.

    def add_step(self, record: Record) -> None:
        number, reason, norm = record["step"], record["skip_reason"], record["grad_norm_pre_clip"]
        self.steps, self.last_step, self.clip_limit = self.steps + 1, number, record["clip_limit"] or 0.0
        self.first_step = number if self.first_step is None else self.first_step
        if reason is not None:
            self.skipped[reason] += 1
            if len(self.first_skipped) < _SHOWN:
                self.first_skipped.append(number)
        elif 0 < self.clip_limit < (norm or 0):
            self.clipped += 1
        if size := record.get("spike"):
            self.spikes += 1
            self.largest_spikes = heapq.nlargest(_SHOWN, [*self.largest_spikes, (size, number)])
        for patch in record.get("changed_by") or ():
            self.repairs[patch] += 1


class _Tally:
    """Builds the summary of one job from its records."""

    def __init__(self, own: JobJournal) -> None:
        start = own.start()
        patches = start["patches"] if start else {}
        self.summary = Summary(own.path, name_run(start), is_mixed=own.job.is_mixed)
        self.summary.precautions = patches.get("precautions", [])
        self.summary.unrepaired = patches.get("unrepaired", [])
        self._findings: dict[str, str] = {}  # The key is the finding's kind.
        self._not_judged: dict[str, object] = {}

    def add(self, record: Record) -> None:
        summary = self.summary
        if record["type"] == "step":
            summary.add_step(record)
        elif record["type"] == "resume":
            summary.resumed_at.append(record["step"])
        elif record["type"] == "warning":
            summary.warnings += 1
        elif record["type"] == "incident" and len(summary.incidents) < _SHOWN:
            summary.incidents.append({key: value for key, value in record.items() if key != "type"})
        elif record["type"] == "audit":
            summary.audits += 1
            summary.audits_with_findings += bool(record["findings"])
            self._not_judged.update(record["not_judged"])
            for finding in record["findings"]:
                self._findings.setdefault(str(finding.get("kind")), finding["text"])

    def finish(self, repeated_steps: int) -> Summary:
        summary = self.summary
        summary.findings, summary.not_judged = list(self._findings.values()), list(self._not_judged)
        summary.skipped, summary.repairs = dict(summary.skipped), dict(summary.repairs)
        summary.repeated_steps = repeated_steps
        return summary


def summarise(journal: Journal, records: Iterable[tuple[int, Record]]) -> list[Summary]:
    """Returns one summary for each job. `records` are the journal's, which the plot may read in the same pass."""
    tallies = {job.number: _Tally(JobJournal(journal, job)) for job in journal.jobs}
    for job, record in records:
        tallies[job].add(record)
    summaries = [tally.finish(journal.repeated_steps[job]) for job, tally in tallies.items()]
    summaries[-1].is_torn = journal.is_torn
    return summaries


def _listed(numbers: Iterable[int], total: int) -> str:
    return ", ".join(f"{number:,}" for number in numbers) + (", ..." if total > _SHOWN else "")


def _steps(summary: Summary) -> str:
    if summary.first_step is None or summary.last_step is None:
        return "none"
    missing, resumes = summary.last_step - summary.first_step + 1 - summary.steps, summary.resumed_at
    remarks = {
        f"from step {summary.first_step:,}": summary.first_step != 1,
        f"resumed at {_listed(resumes[:_SHOWN], len(resumes))}": resumes,
        f"{summary.repeated_steps:,} earlier ones were done again": summary.repeated_steps,
        f"{missing:,} more are missing from the journal": missing > 0,
        "the last line is cut short, as by a kill": summary.is_torn,
        "another job wrote to this file at the same time, so single records may be swapped": summary.is_mixed,
    }
    return "; ".join([f"{summary.steps:,}", *(text for text, applies in remarks.items() if applies)])


def rows_of(summary: Summary) -> list[tuple[str, str]]:
    """Returns a title and a text for each line."""
    skips = sum(summary.skipped.values())
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in summary.skipped.items())
    clipped = f"{summary.clipped / max(summary.steps - skips, 1):.0%} of the applied steps, to {summary.clip_limit:g}"
    largest = ", ".join(f"step {step:,} ({size:,.0f} times the recent norm)" for size, step in summary.largest_spikes)
    verdict = f"{summary.audits_with_findings:,} with a finding" if summary.findings else "no fault found"
    unjudged = f"; not always judged: {', '.join(summary.not_judged)}" if summary.not_judged else ""
    repairs = ", ".join(f"{name} ({counted(count, 'step')})" for name, count in summary.repairs.items())
    # A precaution cannot tell whether it has made a difference.
    no_repair = "none is known to have" if summary.precautions or summary.run == name_run(None) else "none has"
    rows = [
        ("Steps", _steps(summary)),
        ("Skipped", f"{reasons}, in step {_listed(summary.first_skipped, skips)}" if skips else "none"),
        *(("", f"Step {it['step']:,}: {it['text'].partition(NEXT_LINE)[0]}") for it in summary.incidents),
        ("Clipped", clipped if summary.clip_limit or summary.clipped else "no limit"),
        ("Spikes", f"{summary.spikes:,}: {largest}" if summary.spikes else "none"),
        ("Audits", f"{summary.audits:,}, {verdict}{unjudged}" if summary.audits else "none"),
        *(("", line) for text in summary.findings for line in text.split(NEXT_LINE)[:2]),
        ("Repairs", repairs or f"{no_repair} changed the training"),
        *(("", line) for line in remark_on_crashes(summary.repairs)),
    ]
    if summary.unrepaired:
        rows.append(("Unrepaired", ", ".join(summary.unrepaired)))
    return rows
