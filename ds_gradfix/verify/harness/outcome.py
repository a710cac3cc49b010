"""How a trial ended."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...audit import AuditRecord, Finding
from ...run_info import Run
from .ranks import RanksFailed, RanksHung

LOUD = ("crash", "hang")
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
    digest: str = ""  # of the weights after every step
    run: Run | None = None
    warnings: list[str] = field(default_factory=list)  # the plugin's own
    acted: dict[str, int] = field(default_factory=dict)
    traceback: str = ""
    reported: list[str] = field(default_factory=list)  # the defects that the plugin has named, and not repaired
    findings: list[Finding] = field(default_factory=list)  # the live audit's, of all steps
    audit_error: float = 0.0  # the largest that it has measured
    audit_failed: bool = False  # some applied step got no audit
    rank_errors: list[RankError] = field(default_factory=list)  # of a crash; the first rank to fail comes first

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
        return Outcome([Problem("hang", f"ranks {sorted(failure.errors)} did not finish")], traceback=str(failure))
    errors = [_rank_error(report) for report in failure.errors.values()]
    return Outcome([Problem("crash", errors[0].text[:200])], traceback=str(failure), rank_errors=errors)


def fails_as_stock(patched: Outcome, stock: Outcome) -> bool:
    """Whether both runs hang, or both raise the same error in the same function. Only then is a failure stock's."""
    if patched.verdict not in LOUD or patched.verdict != stock.verdict:
        return False
    # Ranks can meet different errors, and which of them fails first is a race.
    return _signatures(patched)[0] in _signatures(stock) or patched.verdict == "hang"


def _signatures(outcome: Outcome) -> list[RankError]:
    errors = outcome.rank_errors or [RankError(outcome.problems[0].text)]
    return [error._replace(text=_VARYING.sub("#", error.text)) for error in errors]


def _rank_error(report: str) -> RankError:
    """A traceback's first unindented line names the error. A rank that died has only left its log."""
    header, *lines = report.strip().splitlines()
    raised_in = ""
    for line in lines if header.startswith("Traceback") else ():
        if frame := _FRAME.match(line):
            raised_in = ":".join(frame.groups())
        elif line and line[0] != " ":
            return RankError(line, raised_in)
    return RankError(header)
