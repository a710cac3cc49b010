"""What an audit has found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ..run_info import Symptom


@dataclass(frozen=True)
class Finding:
    """One fault, as the user sees it."""

    kind: str  # This names the check that has found it.
    parameters: tuple[str, ...]
    text: str
    patches: tuple[str, ...] = ()  # These known defects fit the fault, and are not repaired in this run.


@dataclass(frozen=True)
class AuditRecord:
    """The result of auditing one step or load. It is the same on every rank."""

    step: int
    error: float | None  # This is the gradient's relative error in the worst tensor, or None if it was not judged.
    findings: list[Finding]
    passed: tuple[str, ...] = ()  # These checks were judged in full, and found nothing.
    not_judged: dict[str, str] = field(default_factory=dict)  # For each check, this says what was left out, and why.


class Discrepancy(NamedTuple):
    """A fault as a check describes it. It becomes a Finding once the known defects that fit are added."""

    kind: str
    symptom: Symptom
    parameters: list[str]
    headline: str
    explanation: str = ""
    size: float = 0.0  # The share that is wrong: inf for an exact fault, and 0 if the script may have caused it.
    has_pattern: bool = False  # A factor, a part of the sum or a leftover explains it.


class GradientCopy(NamedTuple):
    """One tensor-parallel rank's gradient for a weight that all of them hold."""

    fingerprint: list[float]
    rounding: float


@dataclass
class AuditReport:
    """One pipeline stage's or tensor-parallel rank's part of an audit.

    A check that lists itself in `checks` has passed, unless it also adds a fault or a reason in `not_judged`.
    """

    checks: list[str] = field(default_factory=list)
    faults: list[Discrepancy] = field(default_factory=list)
    not_judged: dict[str, str] = field(default_factory=dict)
    extent: dict[str, str] = field(default_factory=dict)  # The all-clear adds this to the name of a check that passed.
    runs_scripts_code: bool = False  # The script has replaced some method of the engine or of an optimizer.
    # The gradient check fills in the rest.
    error: float | None = None
    has_doubts: bool = False  # The script does something to the gradients that the audit cannot follow.
    received_squares: float | None = None  # This is the stage's share of the squared norm that the optimizer received.
    norm_tolerance: float = 0.0
    copies: dict[str, GradientCopy] = field(default_factory=dict)


def percent(share: float) -> str:
    """Format an upper bound. One below 0.01% is given as that."""
    return f"{share:.0%}" if share >= 0.1 else f"{max(100 * share, 0.01):.2g}%"
