"""Decides when findings have been confirmed, so that the run must stop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..plan import Decision
from ..run_info import Run
from ..settings import OF_THE_AUDIT, Settings
from .record import AuditReport

NAME = "audit-stop"
_SEVERE = 0.1


def severity(reports: Sequence[AuditReport]) -> dict[str, bool]:
    """Maps each kind of fault in one step's reports to whether it is large, and surely not the script's doing."""
    is_sure = not any(report.has_doubts for report in reports)
    needs_pattern = any(report.runs_scripts_code for report in reports)
    faults = [fault for report in reports for fault in report.faults]
    large = (fault for fault in faults if fault.size >= _SEVERE and is_sure)
    severe = {fault.kind for fault in large if fault.has_pattern or not needs_pattern}
    return {fault.kind: fault.kind in severe for fault in faults}


def has_asked_for_stock(settings: Settings, decisions: Iterable[Decision], run: Run) -> bool:
    """A user who has disabled something that this run needs may want the very fault that the audit finds."""
    idle = {each.patch.name for each in decisions if not each.patch.needed(run)}
    return bool(set(settings.disable) - idle - set(OF_THE_AUDIT))


class Confirmation:
    """A kind of fault is confirmed if two audits in a row find it, and it is severe in the second."""

    def __init__(self) -> None:
        self._suspected: set[str] = set()

    def note(self, found: Mapping[str, bool]) -> tuple[set[str], bool]:
        """Returns the confirmed kinds, and whether any kind is new, so that the next step must be audited."""
        suspected, self._suspected = self._suspected, set(found)
        return {kind for kind in suspected if found.get(kind)}, not suspected.issuperset(found)

    def forget(self) -> None:
        self._suspected = set()
