"""How a trial ended."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...audit import AuditRecord, Finding
from ...facts import Run
from .ranks import RanksFailed, RanksHung

LOUD = ("crash", "hang")


class Problem(NamedTuple):
    kind: str  # update, ranks, skip, norm, pre-clip norm, race, crash or hang
    text: str


@dataclass
class Outcome:
    problems: list[Problem] = field(default_factory=list)
    worst_error: float = 0.0
    digest: str = ""  # of the weights after every step
    run: Run | None = None
    warnings: list[str] = field(default_factory=list)  # the plugin's own
    acted: dict[str, int] = field(default_factory=dict)
    traceback: str = ""
    reported: list[str] = field(default_factory=list)  # the defects that the plugin has named, and not repaired
    findings: list[Finding] = field(default_factory=list)  # the live audit's, of all steps
    audit_error: float = 0.0  # the largest that it has measured
    audit_failed: bool = False  # some applied step got no audit

    def take_audits(self, records: Iterable[AuditRecord | None]) -> None:
        for record in filter(None, records):
            self.findings += [each for each in record.findings if each not in self.findings]
            self.audit_error = max(self.audit_error, record.error or 0.0)

    @property
    def verdict(self) -> str:
        """right, wrong, crash or hang."""
        if not self.problems:
            return "right"
        return self.problems[0].kind if self.problems[0].kind in LOUD else "wrong"

    def __str__(self) -> str:
        if self.problems:
            return f"{self.verdict}: {self.problems[0].text}"
        return f"right: error {self.worst_error:.1e}"


def failed_outcome(failure: RanksFailed) -> Outcome:
    if isinstance(failure, RanksHung):
        problem = Problem("hang", f"ranks {sorted(failure.errors)} did not finish")
    else:
        lines = next(iter(failure.errors.values())).strip().splitlines()
        # A traceback's first unindented line names the error. A rank that died has only left its log.
        after_header = lines[1:] if lines[0].startswith("Traceback") else []
        problem = Problem("crash", next((line for line in after_header if line and line[0] != " "), lines[0])[:200])
    return Outcome([problem], traceback=str(failure))
