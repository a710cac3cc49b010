"""Runs scenarios with the plugin, and judges each run against what is stored of stock."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from dataclasses import replace

from ds_gradfix.verify.harness.outcome import LOUD, Outcome, Problem, RankError, fails_as_stock
from ds_gradfix.verify.harness.plugin import AUDITED, PATCHED
from ds_gradfix.verify.harness.ranks import reusing_ranks
from ds_gradfix.verify.scenarios import Scenario

from . import matrix
from .releases import count_as_tested, use_release
from .results import CONTROL, MatrixTarget, Results, Row, Stock, read_results, scenarios_on, write_results
from .stacks import use_stack

_FOLDERS = re.compile(r"/(?:[\w.+=-]+/)+")


def measure_target(target: MatrixTarget, ids: Collection[str], stock_too: bool) -> None:
    """Call it in a process of its own. An old row stays on record until its new one is measured."""
    if target.stack:
        use_stack(target.stack)
    else:
        use_release(target.release)
    count_as_tested(target.release)
    stored = read_results(target)
    current = {name: row for name, row in stored.items() if name not in ids}
    with reusing_ranks():
        for scenario in (each for each in scenarios_on(target) if each.id in ids):
            stock = stored[scenario.id].stock if scenario.id in stored and not stock_too else None
            current[scenario.id] = measure(scenario, stock, _lacks_proof(scenario, target, current))
            write_results(target, {**stored, **current})


def measure(scenario: Scenario, stock: Stock | None, lacks_proof: bool) -> Row:
    """Runs stock only if it has no row, or before the plugin is blamed for other bits or another error.

    Those also depend on the machine and on torch. So stored evidence can clear a run, but cannot convict it.
    """
    patched = scenario.run(AUDITED if scenario.job else PATCHED)
    if stock is None or judge(scenario, patched, stock) in ("changed", "other error"):
        stock = stock_row(scenario, scenario.run(None))
    verdict = judge(scenario, patched, stock)
    may_prove = lacks_proof and stock.verdict != "right" and verdict == "right"
    row = Row(stock, scenario.run({"disable": [scenario.patch]}).verdict if may_prove else "", verdict)
    if matrix.is_failure(row):
        print(f"{matrix.FAILED} {scenario.id}: {patched}", *patched.warnings[:1], flush=True)
    return row


def stock_row(scenario: Scenario, outcome: Outcome) -> Stock:
    if outcome.verdict == "crash":
        return Stock("crash", json.dumps(sorted(set(_portable_errors(outcome)))))
    return Stock(outcome.verdict, outcome.digest if outcome.verdict == "right" and _is_ordinary(scenario) else "")


def judge(scenario: Scenario, patched: Outcome, stock: Stock) -> str:
    if was_stopped(scenario, patched):
        return "false alarm" if stock.verdict == "right" else "stopped"
    if patched.verdict in LOUD and stock.verdict in LOUD:
        errors = [RankError(*each) for each in json.loads(stock.evidence or "[]")]
        theirs = Outcome([Problem(stock.verdict, "")], rank_errors=errors)
        is_same = fails_as_stock(replace(patched, rank_errors=_portable_errors(patched)), theirs)
        return patched.verdict if is_same else "other error"
    if not _is_ordinary(scenario):
        is_false = patched.verdict == "right" and scenario.patch in patched.reported
        return "false alarm" if is_false else matrix.patched_verdict(patched)
    if patched.verdict != "right":
        return patched.verdict
    if patched.warnings:
        return "false alarm"
    # Where every step is clipped, a gradient that is too small gives the same update but for its last bits.
    must_match = stock.verdict == "right" and not patched.acted.get("double-division")
    return "changed" if must_match and patched.digest != stock.evidence else "right"


def _is_ordinary(scenario: Scenario) -> bool:
    """A control or a framework's run must bring no warning, and must keep the bits of a right stock run."""
    return scenario.patch == CONTROL or scenario.job is not None


def _portable_errors(outcome: Outcome) -> list[RankError]:
    """Returns the errors without the folders of their paths, which differ between machines."""
    errors = outcome.rank_errors or [RankError(outcome.problems[0].text)]
    return [RankError(*(_FOLDERS.sub("", part) for part in error)) for error in errors]


def _lacks_proof(scenario: Scenario, target: MatrixTarget, results: Results) -> bool:
    return any(
        matrix.is_declared(affected, target)
        and not any(map(matrix.proves_patch, matrix.rows_of(results, patch.name, affected.name)))
        for patch in matrix.MEASURED
        for affected in patch.affects
        if patch.repairs and (patch.name, affected.name) == (scenario.patch, scenario.proves)
    )


def was_stopped(scenario: Scenario, outcome: Outcome) -> bool:
    """Whether the scenario's own stop was raised on every rank."""
    stops = [each for each in outcome.rank_errors if f"set disable={scenario.patch}." in each.text]
    return len(stops) == scenario.case.ranks
