"""What each framework scenario did on each stack, and what that says about the patches' declared versions."""

from __future__ import annotations

from pathlib import Path

from ds_gradfix.patches import PATCHES, Patch
from ds_gradfix.verify.harness.outcome import LOUD, Outcome, fails_as_stock
from ds_gradfix.verify.harness.plugin import AUDITED
from ds_gradfix.verify.scenarios import STACK_SCENARIOS, Scenario

from . import matrix
from .fingerprint import fingerprint
from .matrix import Results, Row
from .stacks import Stack, listed_stacks

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "patches" / "stack-results"
PAGE = ROOT / "docs" / "frameworks.md"
MARK = "<!-- Everything below is written by scripts/stack_matrix.py. -->\n"
OF_FRAMEWORKS = [patch for patch in PATCHES if patch.libraries]


def path_of(stack: Stack) -> Path:
    return RESULTS / f"{stack}.csv"


def read_all() -> dict[Stack, Results]:
    return {stack: matrix.read_results(path_of(stack)) for stack in listed_stacks()}


def patched_verdict(stock: Outcome, patched: Outcome) -> str:
    if patched.verdict in LOUD and not fails_as_stock(patched, stock):
        return "new error"
    if patched.verdict != "right":
        return matrix.patched_verdict(patched, stock=stock) if patched.verdict in LOUD else patched.verdict
    if patched.warnings:
        return "false alarm"
    # Where every step is clipped, a gradient that is too small gives the same update but for its last bits.
    changed = stock.verdict == "right" and stock.digest != patched.digest and not patched.acted.get("double-division")
    return "changed" if changed else "right"


def measure(scenario: Scenario, stack: Stack, results: Results) -> tuple[Row, Outcome]:
    (patch,) = (each for each in PATCHES if each.name == scenario.patch)
    stock, patched = scenario.run(None), scenario.run(AUDITED)
    proven = any(map(matrix.proves_patch, matrix.rows_proving(patch.name, scenario.proves, results)))
    declared = any(each.fits(stack.frameworks) for each in patch.affects if each.name == scenario.proves)
    open_question = stock.problems and not patched.problems and declared and not proven
    without = scenario.run({"disable": [patch.name]}).verdict if open_question else ""
    return Row(stock.verdict, without, patched_verdict(stock, patched), fingerprint()), patched


def failures(results: dict[Stack, Results]) -> list[str]:
    wanted = [each.id for each in STACK_SCENARIOS]
    return [
        f"{stack} {name}: {rows[name].patched if name in rows else 'not measured'}"
        for stack, rows in results.items()
        for name in wanted
        if name not in rows or matrix.is_failure(rows[name])
    ]


def needless(patch: Patch, results: dict[Stack, Results]) -> list[str]:
    """A range that is too narrow shows as a failure."""
    found = []
    for affected in patch.affects:
        fitting = (stack for stack in results if affected.fits(stack.frameworks))
        rows = {stack: matrix.rows_proving(patch.name, affected.name, results[stack]) for stack in fitting}
        stacks = [
            str(stack)
            for stack, own in rows.items()
            if not any(matrix.proves_patch(row) or row.patched in LOUD for row in own)
        ]
        if stacks:
            found.append(f"{patch.name} is declared for {affected.condition}, but not needed on {', '.join(stacks)}")
    return found


def render(results: dict[Stack, Results]) -> str:
    columns = [(patch.name, each) for patch in OF_FRAMEWORKS for each in patch.affects]
    rows = [row for each in results.values() for row in each.values()]
    lines = [
        "",
        f"There are {len(rows)} results on {len(results)} stacks. Stock is silently wrong in "
        f"{sum(row.stock == 'wrong' for row in rows)} of them, and the patched run in "
        f"{sum(row.patched == 'wrong' for row in rows)}. In {sum(row.patched in LOUD for row in rows)}, both stop "
        "with an error.",
        "",
        ", ".join(f"`{mark}` {text}" for text, mark in matrix.MARKS.items() if text != matrix.REPORTED) + ".",
        "",
        "| transformers | accelerate | DeepSpeed | "
        + " | ".join(f"{name} ({each.name})" if each.name else name for name, each in columns)
        + " |",
        "|---" * (len(columns) + 3) + "|",
    ]
    for stack, own in reversed(results.items()):
        marks = (matrix.MARKS[matrix.cell(matrix.rows_proving(name, each.name, own))] for name, each in columns)
        lines.append(f"| {' | '.join([*stack[:3], *marks])} |")
    return "\n".join(lines) + "\n"
