"""What each scenario did on each release, and what that says about a patch."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from .outcome import LOUD, Outcome

CONTROL = "control"  # in place of a patch's name, for the healthy runs

REPAIRED, NOT_AFFECTED, REPORTED, COULD_NOT_RUN, FAILED = (
    "repaired",
    "not affected",
    "reported only",
    "could not run",
    "FAILED",
)


class Row(NamedTuple):
    """Verdicts. `without` has every patch but the scenario's own, and is measured until that proves the patch."""

    stock: str
    without: str
    patched: str  # also: "warned" for wrong but announced, and "changed" for a control that lost its bits


Results = dict[str, Row]  # by scenario id


def patched_verdict(outcome: Outcome) -> str:
    warned = outcome.verdict == "wrong" and any("trains wrongly" in text for text in outcome.warnings)
    return "warned" if warned else outcome.verdict


def proves_patch(row: Row) -> bool:
    return row.stock != "right" and row.without not in ("right", "") and row.patched == "right"


def is_failure(row: Row) -> bool:
    """Silently wrong, or broken by the plugin."""
    return row.patched not in ("right", "warned") and not (row.patched in LOUD and row.stock in LOUD)


def rows_of(patch: str, results: Mapping[str, Row]) -> list[Row]:
    return [row for name, row in results.items() if name.partition("/")[0] == patch]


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
