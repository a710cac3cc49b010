"""What was found in a folder. The fields are keys of `check --json`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Remark:
    kind: str
    text: str
    tensors: list[str]


@dataclass
class Evidence:
    """Nothing that stands under `not_checked` has passed."""

    findings: list[Remark] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: list[Remark] = field(default_factory=list)
    equal: int | None = None  # With --against, so many tensors were found equal to the checkpoint's.
    is_conclusive: bool = True

    @property
    def verdict(self) -> str:
        if self.findings:
            return "ruined" if self.equal is None else "differs"
        if not self.is_conclusive:
            return "cannot tell"
        return "no fault found" if self.equal is None else "matches"

    def find(self, kind: str, text: str, tensors: Iterable[str] | None = None) -> None:
        """Add a finding, unless it is about an empty list of tensors."""
        _add(self.findings, kind, text, tensors)

    def leave_out(self, kind: str, text: str, tensors: Iterable[str] | None = None) -> None:
        _add(self.not_checked, kind, text, tensors)


def _add(remarks: list[Remark], kind: str, text: str, tensors: Iterable[str] | None) -> None:
    names = list(dict.fromkeys(tensors or ()))
    if names or tensors is None:
        remarks.append(Remark(kind, text, names))
