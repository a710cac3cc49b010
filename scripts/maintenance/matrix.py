"""Says what the results mean for each patch, and whether its declared versions agree with them."""

from __future__ import annotations

from ds_gradfix.patches import PATCHES, Affected, Patch
from ds_gradfix.verify.harness.outcome import LOUD, Outcome
from ds_gradfix.versions import within

from .results import BY_ID, Matrix, MatrixTarget, Results, Row, scenarios_on

MEASURED = [patch for patch in PATCHES if patch.on_cpu]  # The others need a GPU.
OF_DEEPSPEED = [patch for patch in MEASURED if not patch.libraries]
OF_FRAMEWORKS = [patch for patch in MEASURED if patch.libraries]

REPAIRED, NOT_AFFECTED, REPORTED = "repaired", "not affected", "stopped or warned of"
COULD_NOT_RUN, NOT_MEASURED, FAILED = "could not run", "not measured", "FAILED"
_NAMED = ("warned", "stopped")  # The plugin has named the defect, and has not repaired it.


def patched_verdict(outcome: Outcome) -> str:
    warned = outcome.verdict == "wrong" and outcome.reported and outcome.warnings
    return "warned" if warned else outcome.verdict


def proves_patch(row: Row) -> bool:
    return row.stock.verdict != "right" and row.without not in ("right", "") and row.patched == "right"


def is_failure(row: Row) -> bool:
    """The patched run is silently wrong, or the plugin has broken it."""
    return row.patched not in ("right", *_NAMED) and not (row.patched in LOUD and row.stock.verdict in LOUD)


def failed_ids(results: Results) -> list[str]:
    return [name for name, row in results.items() if is_failure(row)]


def missing_ids(target: MatrixTarget, results: Results) -> list[str]:
    return [each.id for each in scenarios_on(target) if each.id not in results]


def _belongs(name: str, patch: str, affected: str | None) -> bool:
    return BY_ID[name].patch == patch and affected in (None, BY_ID[name].proves)


def rows_of(results: Results, patch: str, affected: str | None = None) -> list[Row]:
    """Returns the rows of a patch, or only those that prove one of its `affects`."""
    return [row for name, row in results.items() if _belongs(name, patch, affected)]


def is_declared(affected: Affected, target: MatrixTarget) -> bool:
    return within(target.release, *affected.releases) and affected.fits(target.stack and target.stack.library_versions)


def cell(target: MatrixTarget, results: Results, patch: str, affected: str | None = None) -> str:
    rows = rows_of(results, patch, affected)
    if any(map(is_failure, rows)):
        return FAILED
    if any(row.patched in _NAMED for row in rows):
        return REPORTED
    if any(map(proves_patch, rows)):
        return REPAIRED
    if any(_belongs(name, patch, affected) for name in missing_ids(target, results)):
        return NOT_MEASURED
    return COULD_NOT_RUN if any(row.patched in LOUD for row in rows) else NOT_AFFECTED


def disagreements(patch: Patch, matrix: Matrix) -> list[str]:
    """Names the ranges to correct. Where a scenario is not measured yet, the declaration is trusted."""
    own = {target: rows for target, rows in matrix.items() if bool(target.stack) == bool(patch.libraries)}
    findings = {
        "is not declared, but needed, on": [
            target
            for target, rows in own.items()
            if not any(is_declared(each, target) for each in patch.affects)
            and any(row.patched in ("wrong", *_NAMED) or proves_patch(row) for row in rows_of(rows, patch.name))
        ]
    }
    for affected in patch.affects:
        if any(_belongs(name, patch.name, affected.name) for name in BY_ID):
            findings[f"is declared for {affected.condition}, but not needed for that, on"] = [
                target for target, rows in own.items() if _is_needless(patch, affected, target, rows)
            ]
    return [f"{patch.name} {what} {', '.join(map(str, targets))}" for what, targets in findings.items() if targets]


def _is_needless(patch: Patch, affected: Affected, target: MatrixTarget, results: Results) -> bool:
    if not is_declared(affected, target):
        return False
    # A defect that is only named goes on warning once DeepSpeed has fixed it.
    is_fixed = any(row.patched == "false alarm" for row in rows_of(results, patch.name, affected.name))
    return (is_fixed and not patch.repairs) or cell(target, results, patch.name, affected.name) == NOT_AFFECTED
