"""Sums a journal up: what happened, and did the plugin change anything?"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from .format import Record
from .reader import Journal, name_run

_SHOWN = 3


@dataclass
class Summary:
    """Its fields are the keys of the JSON."""

    path: str
    run: str
    steps: int = 0
    first_step: int | None = None
    last_step: int | None = None
    resumed_at: list[int] = field(default_factory=list)
    repeated_steps: int = 0  # replaced by those of a later start or resume, and counted nowhere else
    is_torn: bool = False
    skipped: dict[str, int] = field(default_factory=Counter)  # by reason
    first_skipped: list[int] = field(default_factory=list)
    clipped: int = 0
    clip_limit: float = 0.0
    spikes: int = 0
    largest_spikes: list[tuple[float, int]] = field(default_factory=list)  # times the typical norm, and the step
    audits: int = 0
    audits_with_findings: int = 0
    findings: list[str] = field(default_factory=list)  # the first of each kind
    not_judged: list[str] = field(default_factory=list)
    repairs: dict[str, int] = field(default_factory=Counter)  # by patch: the steps in which it made a difference
    precautions: list[str] = field(default_factory=list)
    unrepaired: list[str] = field(default_factory=list)
    warnings: int = 0

    def add_step(self, record: Record) -> None:
        number, reason, norm = record["step"], record["skip_reason"], record["grad_norm_pre_clip"]
        self.steps, self.last_step, self.clip_limit = self.steps + 1, number, record["clip_limit"]
        self.first_step = number if self.first_step is None else self.first_step
        if reason is not None:
            self.skipped[reason] += 1
            self.first_skipped += [number] * (len(self.first_skipped) < _SHOWN)
        elif 0 < self.clip_limit < (norm or 0):
            self.clipped += 1
        if size := record.get("spike"):
            self.spikes += 1
            self.largest_spikes = heapq.nlargest(_SHOWN, [*self.largest_spikes, (size, number)])
        for patch in record.get("changed_by") or ():
            self.repairs[patch] += 1


def summarise(journal: Journal, records: Iterable[Record] | None = None) -> Summary:
    """`records` are the journal's, where somebody else looks at them on the way."""
    summary, kinds = Summary(str(journal.path), name_run(journal.start)), set()
    for record in journal if records is None else records:
        if record["type"] == "step":
            summary.add_step(record)
        elif record["type"] == "resume":
            summary.resumed_at.append(record["step"])
        elif record["type"] == "warning":
            summary.warnings += 1
        elif record["type"] == "audit":
            summary.audits += 1
            summary.audits_with_findings += bool(record["findings"])
            summary.not_judged += [link for link in record["not_judged"] if link not in summary.not_judged]
            for finding in (each for each in record["findings"] if str(each.get("kind")) not in kinds):
                kinds.add(str(finding.get("kind")))
                summary.findings.append(finding["text"])
    summary.precautions, summary.unrepaired = (
        journal.start["patches"].get(key, []) for key in ("precautions", "unrepaired")
    )
    summary.repeated_steps, summary.is_torn = journal.repeated_steps, journal.is_torn
    summary.skipped, summary.repairs = dict(summary.skipped), dict(summary.repairs)
    return summary


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _listed(numbers: Iterable[int], total: int) -> str:
    return ", ".join(f"{number:,}" for number in numbers) + ", ..." * (total > _SHOWN)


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
    }
    return "; ".join([f"{summary.steps:,}", *(text for text, applies in remarks.items() if applies)])


def rows_of(summary: Summary) -> list[tuple[str, str]]:
    """A title and a text for each line."""
    skips = sum(summary.skipped.values())
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in summary.skipped.items())
    clipped = f"{summary.clipped / max(summary.steps - skips, 1):.0%} of the applied steps, to {summary.clip_limit:g}"
    largest = ", ".join(f"step {step:,} ({size:,.0f} times the recent norm)" for size, step in summary.largest_spikes)
    verdict = f"{summary.audits_with_findings:,} with a finding" if summary.findings else "no fault found"
    unjudged = f"; not always judged: {', '.join(summary.not_judged)}" * bool(summary.not_judged)
    repairs = ", ".join(f"{name} ({_count(count, 'step')})" for name, count in summary.repairs.items())
    rows = [
        ("Steps", _steps(summary)),
        ("Skipped", f"{reasons}, in step {_listed(summary.first_skipped, skips)}" if skips else "none"),
        ("Clipped", clipped if summary.clip_limit or summary.clipped else "no limit"),
        ("Spikes", f"{summary.spikes:,}: {largest}" if summary.spikes else "none"),
        ("Audits", f"{summary.audits:,}, {verdict}{unjudged}" if summary.audits else "none"),
        *(("", line) for text in summary.findings for line in text.split("\n")[:2]),
        (
            "Repairs",
            repairs or ("none is known to have" if summary.precautions else "none has") + " changed the training",
        ),
    ]
    if summary.precautions:
        rows.append(("", f"on as a precaution, and unable to tell: {', '.join(summary.precautions)}"))
    return rows + [("Unrepaired", ", ".join(summary.unrepaired))] * bool(summary.unrepaired)
