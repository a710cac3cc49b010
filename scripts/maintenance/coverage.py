"""Compares the live audit's verdict on stock DeepSpeed with that of the replay in plain PyTorch."""

from __future__ import annotations

from ds_gradfix.patches import NOTICES_AND_STOPS
from ds_gradfix.verify.harness.outcome import LOUD, Outcome, fails_as_stock
from ds_gradfix.verify.harness.plugin import OBSERVED
from ds_gradfix.verify.scenarios import SCENARIOS, Scenario

FLAGGED, MISSED, QUIET, FALSE, STOCK_IS_LOUD = (
    "flagged",
    "missed",
    "right and quiet",
    "falsely accused",
    "crash or hang as on stock, with nothing to audit",
)
BROKEN = "stopped by an error that stock does not have"
HIDDEN = "flagged where clipping hides a wrong gradient"
_NAMED = [each.name for each in NOTICES_AND_STOPS]  # These get their warning under `observe` too.
# A race changes no update unless its schedule is bad. tests/audit/test_audit_faults.py runs the audit under one.
_RACES = ("overlap-comm", "zero3-streams")
# These spoil the weights before an engine exists, or a file after the training.
_OUTSIDE = ("partitioned-writes", "placeholder-save", "missing-export", "export-script")


def audited_scenarios(release: str) -> list[Scenario]:
    return [each for each in SCENARIOS if each.can_run(release) and each.patch not in (*_RACES, *_NAMED, *_OUTSIDE)]


def compare_judges(outcome: Outcome) -> str:
    if outcome.verdict in LOUD:
        return STOCK_IS_LOUD
    kinds = {problem.kind for problem in outcome.problems} - {"norm"}  # Stock reports the norm before clipping.
    if kinds - {"pre-clip norm"}:
        return FLAGGED if outcome.findings else MISSED
    return QUIET if not outcome.findings else HIDDEN if kinds else FALSE


def audit_scenario(scenario: Scenario) -> tuple[str, Outcome]:
    outcome = scenario.run(OBSERVED)
    if outcome.verdict in LOUD and not fails_as_stock(outcome, scenario.run(None)):
        return BROKEN, outcome
    return compare_judges(outcome), outcome
