"""Describes how a trial ended. A trial is one run of a case, stock or patched."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...audit import AuditRecord, Finding
from ...run_info import Run
from .ranks import RanksFailed, RanksHung

LOUD = ("crash", "hang")  # the verdicts that a user would notice without our help
_FRAME = re.compile(r'  File "(.*)", line \d+, in (.*)')
# Scratch folders, addresses, ranks and sizes differ between two runs that meet the same error.
_VARYING = re.compile(r"ds_gradfix_\w{8}\b|0x[0-9a-f]+|\d+")


class Problem(NamedTuple):
    kind: str  # update, ranks, skip, norm, pre-clip norm, race, crash or hang
    text: str


class RankError(NamedTuple):
    text: str
    raised_in: str = ""  # the file and the function


@dataclass
class Outcome:
    problems: list[Problem] = field(default_factory=list)
    worst_error: float = 0.0
    digest: str = ""  # a hash of the weights after every step
    run: Run | None = None
    warnings: list[str] = field(default_factory=list)  # the plugin's own
    acted: dict[str, int] = field(default_factory=dict)  # how often each patch has made a difference
    traceback: str = ""
    reported: list[str] = field(default_factory=list)  # the defects that the plugin has named, and not repaired
    findings: list[Finding] = field(default_factory=list)  # those of the live audit, from all steps
    audit_error: float = 0.0  # the largest error that the audit has measured
    audit_failed: bool = False  # Some applied step was not audited.
    rank_errors: list[RankError] = field(default_factory=list)  # After a crash, in the order in which ranks failed.

    def take_audits(self, records: Iterable[AuditRecord | None]) -> None:
        for record in filter(None, records):
            self.findings += [each for each in record.findings if each not in self.findings]
            self.audit_error = max(self.audit_error, record.error or 0.0)

    @property
    def verdict(self) -> str:
        """One of "right", "wrong", "crash" and "hang"."""
        if not self.problems:
            return "right"
        return self.problems[0].kind if self.problems[0].kind in LOUD else "wrong"

    def __str__(self) -> str:
        if self.problems:
            return f"{self.verdict}: {self.problems[0].text}"
        return f"right: within {max(1, math.ceil(self.worst_error * 10_000)) / 100:g}%"


def failed_outcome(failure: RanksFailed) -> Outcome:
    if isinstance(failure, RanksHung):
        return Outcome([Problem("hang", f"ranks {sorted(failure.errors)} did not finish")], traceback=str(failure))
    errors = [_rank_error(report) for report in failure.errors.values()]
    return Outcome([Problem("crash", errors[0].text[:200])], traceback=str(failure), rank_errors=errors)


def fails_as_stock(patched: Outcome, stock: Outcome) -> bool:
    """Whether both runs hang, or raise the same error in the same function. Only then is the plugin cleared."""
    if patched.verdict not in LOUD or patched.verdict != stock.verdict:
        return False
    # Ranks can meet different errors, and which of them fails first is a race.
    return _signatures(patched)[0] in _signatures(stock) or patched.verdict == "hang"


def _signatures(outcome: Outcome) -> list[RankError]:
    errors = outcome.rank_errors or [RankError(outcome.problems[0].text)]
    return [error._replace(text=_VARYING.sub("#", error.text)) for error in errors]


def _rank_error(report: str) -> RankError:
    """Reads the error from a traceback's first unindented line. A rank that died has left no traceback."""
    header, *lines = report.strip().splitlines()
    raised_in = ""
    for line in lines if header.startswith("Traceback") else ():
        if frame := _FRAME.match(line):
            raised_in = ":".join(frame.groups())
        elif line and line[0] != " ":
            return RankError(line, raised_in)
    return RankError(header)
