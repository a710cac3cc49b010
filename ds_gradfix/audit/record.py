"""What an audit has found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ..run_info import Symptom


@dataclass(frozen=True)
class Finding:
    kind: str  # the link: gradient, update, weights, rate or resume; or replicas, or order
    parameters: tuple[str, ...]
    text: str
    patches: tuple[str, ...] = ()  # known defects of this run that fit, and that are not repaired


@dataclass(frozen=True)
class AuditRecord:
    """The same on every rank."""

    step: int
    error: float | None  # of the gradient, relative, in the worst tensor; None if it was not judged
    findings: list[Finding]
    passed: tuple[str, ...] = ()  # the links that were judged in full, and hold
    not_judged: dict[str, str] = field(default_factory=dict)  # by link: what was left out, and why


class Discrepancy(NamedTuple):
    """A finding as its link words it."""

    kind: str
    symptom: Symptom
    parameters: list[str]
    headline: str
    explanation: str = ""


class Copy(NamedTuple):
    """One tensor-parallel rank's view of a weight that all of them hold."""

    gradient: list[float]  # its fingerprint
    rounding: float


@dataclass
class AuditReport:
    """One pipeline stage's or tensor-parallel rank's part of an audit."""

    links: list[str] = field(default_factory=list)
    faults: list[Discrepancy] = field(default_factory=list)
    not_judged: dict[str, str] = field(default_factory=dict)
    error: float | None = None
    received_squares: float | None = None  # its share of the squared norm that the optimizer received
    norm_tolerance: float = 0.0
    copies: dict[str, Copy] = field(default_factory=dict)
