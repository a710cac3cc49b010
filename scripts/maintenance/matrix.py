"""What each scenario did on each release, and what that says about a patch."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from ds_gradfix.facts import within
from ds_gradfix.patches import NOTICES, PATCHES, Affected, Patch
from ds_gradfix.verify.harness.outcome import LOUD, Outcome, fails_as_stock
from ds_gradfix.verify.scenarios import CONTROLS, SCENARIOS, STACK_SCENARIOS

from .fingerprint import fingerprint

# The others are in the matrix of stacks, or need a GPU.
OF_DEEPSPEED = [patch for patch in PATCHES if patch.on_cpu and not patch.libraries]
CONTROL = "control"  # in place of a patch's name, for the healthy runs

REPAIRED, NOT_AFFECTED, REPORTED, COULD_NOT_RUN, FAILED = (
    "repaired",
    "not affected",
    "reported only",
    "could not run",
    "FAILED",
)
MARKS = {
    REPAIRED: "●",
    NOT_AFFECTED: "·",
    REPORTED: "!",
    COULD_NOT_RUN: "?",
    FAILED: "✗",
}


class Row(NamedTuple):
    """Verdicts. `without` has every patch but the scenario's own, and is measured until that gives a proof."""

    stock: str
    without: str
    patched: str  # also: "warned" for wrong but announced, and "changed" for a control that lost its bits
    code: str = ""  # the fingerprint of the code that it was measured with


Results = dict[str, Row]  # by scenario id


def patched_verdict(outcome: Outcome, patch: str = "", stock: Outcome | None = None) -> str:
    if stock is not None and outcome.verdict in LOUD and stock.verdict in LOUD and not fails_as_stock(outcome, stock):
        return "other error"
    if outcome.verdict == "right" and patch in outcome.reported:
        return "false alarm"
    warned = outcome.verdict == "wrong" and outcome.reported and outcome.warnings
    return "warned" if warned else outcome.verdict


def proves_patch(row: Row) -> bool:
    return row.stock != "right" and row.without not in ("right", "") and row.patched == "right"


def is_failure(row: Row) -> bool:
    """Silently wrong, or broken by the plugin."""
    return row.patched not in ("right", "warned") and not (row.patched in LOUD and row.stock in LOUD)


def rows_of(patch: str, results: Mapping[str, Row]) -> list[Row]:
    return [row for name, row in results.items() if name.partition("/")[0] == patch]


def rows_proving(patch: str, affected: str, results: Mapping[str, Row]) -> list[Row]:
    """Those for one of the patch's pairs of releases and condition."""
    ids = (each.id for each in (*SCENARIOS, *STACK_SCENARIOS) if (each.patch, each.proves) == (patch, affected))
    return [results[name] for name in ids if name in results]


def stale_rows(results: Mapping[str, Row]) -> list[str]:
    return [name for name, row in results.items() if row.code != fingerprint()]


def failed_rows(results: Mapping[str, Row]) -> list[str]:
    return [name for name, row in results.items() if is_failure(row)]


def cell(rows: Iterable[Row]) -> str:
    rows = list(rows)
    if any(map(is_failure, rows)):
        return FAILED
    if any(row.patched == "warned" for row in rows):
        return REPORTED
    if any(map(proves_patch, rows)):
        return REPAIRED
    return COULD_NOT_RUN if any(row.patched in LOUD for row in rows) else NOT_AFFECTED


def read_results(path: Path) -> Results:
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        return {name: Row(*verdicts) for name, *verdicts in list(csv.reader(file))[1:]}


def write_results(path: Path, results: Mapping[str, Row]) -> None:
    draft = path.with_suffix(".tmp")  # an interrupted run must not leave half a file
    with draft.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [("scenario", *Row._fields), *((k, *results[k]) for k in sorted(results))]
        )
    draft.replace(path)


def wanted_ids(release: str) -> list[str]:
    return [
        *(f"{CONTROL}/{name}" for name in CONTROLS),
        *(each.id for each in SCENARIOS if each.can_run(release)),
    ]


def read_all(folder: Path) -> dict[str, Results]:
    """By release, newest first."""
    paths = sorted(folder.glob("*.csv"), key=lambda path: Version(path.stem), reverse=True)
    return {path.stem: read_results(path) for path in paths}


def disagreements(patch: Patch, results: dict[str, Results]) -> list[str]:
    cells = {release: cell(rows_of(patch.name, rows)) for release, rows in results.items()}
    declared = {release for release in cells if within(release, *patch.releases)}
    findings = {
        "is declared, but not needed, on": [each for each in cells if each in declared and cells[each] == NOT_AFFECTED],
        "is not declared, but needed, on": [
            each for each in cells if each not in declared and cells[each] not in (NOT_AFFECTED, COULD_NOT_RUN)
        ],
    }
    # A range that is too narrow for one condition leaves its scenario FAILED. One that is too wide shows here.
    for affected in patch.affects if len(patch.affects) > 1 else ():
        rows = {
            each: rows_proving(patch.name, affected.name, results[each])
            for each in results
            if within(each, *affected.releases)
        }
        needless = [
            each for each in rows if rows[each] and all("right" in (row.stock, row.without) for row in rows[each])
        ]
        findings[f"is declared for {affected.condition}, but not needed for that, on"] = needless
    return [f"{patch.name} {what} {', '.join(releases)}" for what, releases in findings.items() if releases]


def ranges_of(declared: Patch | Affected) -> str:
    return " or ".join(f"`{each}`" for each in declared.libraries or declared.releases)


def _where(patch: Patch) -> str:
    return "<br>".join(f"{ranges_of(each)}: {each.condition}" for each in patch.affects)


def _row(patch: Patch) -> str:
    effect = patch.summary + ("" if patch.repairs else " **Reported only.**")
    return f"| [{patch.name}]({patch.name}.md) | {effect} | {_where(patch)} |"


def passed(results: dict[str, Results]) -> list[str]:
    """Oldest first: the releases that were measured in full, with no failure."""
    whole = (release for release, rows in results.items() if set(rows) == set(wanted_ids(release)))
    return sorted((each for each in whole if not any(map(is_failure, results[each].values()))), key=Version)


def _notice_row(patch: Patch) -> str:
    unmeasured = "" if patch.on_cpu else " It needs GPUs, so its releases are inferred from upstream, not measured."
    return f"| `{patch.name}` | {patch.summary}{unmeasured} | {_where(patch)} | {patch.workaround} |"


def _by_release(results: dict[str, Results]) -> list[str]:
    """Newest first, each release by how it differs from the one above it."""
    lines, above = ["| Release | Also wrong here | No longer wrong here | Code |", "|---|---|---|---|"], None
    for release, rows in results.items():
        cells = {name: cell(rows_of(name, rows)) for name in (*(each.name for each in OF_DEEPSPEED), CONTROL)}
        # Where stock stops with an error, the declaration stands in for the measurement.
        declared = {each.name for each in OF_DEEPSPEED if within(release, *each.releases)}
        wrong = [
            name + f" ({FAILED})" * (found == FAILED)
            for name, found in cells.items()
            if found not in (NOT_AFFECTED, COULD_NOT_RUN) or (found == COULD_NOT_RUN and name in declared)
        ]
        new, gone = (
            [each for each in one if each not in other] for one, other in ((wrong, above or []), (above or [], wrong))
        )
        codes = ", ".join(sorted({row.code or "earlier" for row in rows.values()}))
        lines.append(f"| {release} | {', '.join(new)} | {', '.join(gone)} | {codes} |")
        above = wrong
    return lines


def render_page(results: dict[str, Results]) -> str:
    own = [patch for patch in PATCHES if not patch.libraries and patch not in NOTICES]
    lines = [
        "# Patches",
        "",
        "<!-- Written by scripts/matrix.py from the patches' declarations and results/. -->",
        "",
        "`ds-gradfix check CONFIG` picks from these tables what concerns your release and your run.",
        "",
        "| Patch | Without it | Releases and runs |",
        "|---|---|---|",
        *map(_row, own),
        "",
        "## Between a framework and DeepSpeed",
        "",
        "These are measured on [stacks of versions](../docs/frameworks.md#the-matrix-of-stacks).",
        "",
        "| Patch | Without it | Libraries and runs |",
        "|---|---|---|",
        *(_row(patch) for patch in PATCHES if patch.libraries),
        "",
        "## Named, and not repaired",
        "",
        "A run that meets one of these gets a warning, which `strict` makes an error and `disable=NAME` turns off.",
        "",
        "| Name | What happens | Releases and runs | What to do |",
        "|---|---|---|---|",
        *map(_notice_row, NOTICES),
        "",
        "## What is wrong on my release",
        "",
        "The first row lists all that is wrong on the newest release, and each further row says how its release",
        "differs from the one above. [docs/verification.md](../docs/verification.md) has the method. Code is the",
        "fingerprint of the plugin that the row was measured with, and `python scripts/matrix.py --stale` says whether",
        "that is the present one.",
        "",
        *_by_release(results),
    ]
    return "\n".join(lines) + "\n"
