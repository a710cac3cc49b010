"""Stores the results of the matrices: stock's in patches/results/stock, and the plugin's in patches/results/patched."""

from __future__ import annotations

import csv
import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from ds_gradfix.verify.scenarios import CLIP, FAMILIES, SCENARIOS, STACK_SCENARIOS, Scenario
from ds_gradfix.versions import tested_releases

from .releases import PINNED
from .stacks import Stack, listed_stacks, pinned_stacks

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "patches" / "results"
STAMP = FOLDER / "stamp.json"
CONTROL = "control"  # This stands in place of a patch's name for the healthy runs.
# These runs meet no defect on most releases. Wherever stock gets one right, the plugin must keep its bits.
CONTROLS = {
    # Some releases do not divide a pipeline's micro-batches, and clipping hides that from all but the last bit.
    name: dataclasses.replace(case, optimizer="momentum", groups=2, clip=CLIP, accumulation=1 if case.pipeline else 2)
    for name, case in FAMILIES.items()
}
_CONTROLS = [Scenario(CONTROL, name, case) for name, case in CONTROLS.items()]
BY_ID = {each.id: each for each in (*_CONTROLS, *SCENARIOS, *STACK_SCENARIOS)}


class MatrixTarget(NamedTuple):
    """What the scenarios run on: a DeepSpeed release, alone or under a stack of libraries."""

    release: str
    stack: Stack | None = None

    def __str__(self) -> str:
        return str(self.stack or self.release)


@functools.cache
def scenarios_on(target: MatrixTarget) -> list[Scenario]:
    return [each for each in BY_ID.values() if bool(each.job) == bool(target.stack) and each.can_run(target.release)]


class Stock(NamedTuple):
    """Stock's result in one scenario. It is a fact about DeepSpeed, which no edit of the plugin changes."""

    verdict: str  # right, wrong, crash or hang
    evidence: str = ""  # the digest of a right run's weights, or a crash's errors as JSON


class Row(NamedTuple):
    stock: Stock
    without: str  # The verdict with every patch but the scenario's own. It is measured until it gives a proof.
    patched: str  # Besides stock's verdicts: "warned", "stopped", "false alarm", "changed" and "other error".


Results = dict[str, Row]  # by scenario id
Matrix = dict[MatrixTarget, Results]


def all_targets() -> list[MatrixTarget]:
    """The releases and then the stacks, each from the newest to the oldest."""
    stacks = [MatrixTarget(each.deepspeed, each) for each in reversed(listed_stacks())]
    stored = {path.stem for path in (FOLDER / "stock").glob("*.csv") if "-" not in path.stem}
    return [*map(MatrixTarget, sorted({*stored, *tested_releases()}, key=Version, reverse=True)), *stacks]


def pinned_targets() -> list[MatrixTarget]:
    return [*map(MatrixTarget, PINNED), *(MatrixTarget(each.deepspeed, each) for each in pinned_stacks())]


def definition_of(scenario: Scenario) -> str:
    """A hash of the data that decides what stock does in this scenario. It covers no code."""
    data = [scenario.case, scenario.job, scenario.check_norm, scenario.runner]
    return hashlib.sha256(ascii(_plain(data)).encode()).hexdigest()[:7]


def _plain(value: object) -> object:
    """Leaves out defaults and the names of classes and functions, so that a new field or a rename changes nothing."""
    if dataclasses.is_dataclass(value):
        fields = ((each, getattr(value, each.name)) for each in dataclasses.fields(value))
        return _plain({each.name: given for each, given in fields if given not in (each.default, {})})
    if isinstance(value, Mapping):
        return sorted((key, _plain(each)) for key, each in value.items())
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    if isinstance(value, functools.partial):
        return _plain([value.args, value.keywords])
    return "function" if callable(value) else value


_DEFINITIONS = {name: definition_of(scenario) for name, scenario in BY_ID.items()}


def read_results(target: MatrixTarget) -> Results:
    """The rows of a scenario that was changed or removed since they were measured do not count."""
    stock, patched = (_read(FOLDER / side / f"{target}.csv") for side in ("stock", "patched"))
    return {
        each.id: Row(Stock(*stock[each.id][1:]), *patched[each.id][1:])
        for each in scenarios_on(target)
        if all(each.id in side and side[each.id][0] == _DEFINITIONS[each.id] for side in (stock, patched))
    }


def read_matrix() -> Matrix:
    return {target: read_results(target) for target in all_targets()}


def write_results(target: MatrixTarget, results: Results) -> None:
    _write(FOLDER / "stock" / f"{target}.csv", Stock._fields, {name: row.stock for name, row in results.items()})
    _write(FOLDER / "patched" / f"{target}.csv", Row._fields[1:], {name: row[1:] for name, row in results.items()})


def _read(path: Path) -> dict[str, list[str]]:
    if not path.exists():
        return {}
    with path.open(newline="", encoding="utf-8") as file:
        return {name: columns for name, *columns in csv.reader(file)}


def _write(path: Path, header: tuple[str, ...], rows: Mapping[str, tuple[object, ...]]) -> None:
    draft = path.with_suffix(".tmp")  # An interrupted run must not leave half a file.
    with draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["scenario", "definition", *header])
        writer.writerows([name, _DEFINITIONS[name], *rows[name]] for name in sorted(rows))
    draft.replace(path)
