"""Scenarios for the 1-bit optimizers. Compression is lossy, so they are judged by bounds and not by a replay."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from ...compat import adapters
from ..harness.outcome import Outcome, Problem, failed_outcome
from ..harness.plugin import Plugin, captured_messages, switch_plugin, times_acted
from ..harness.ranks import RanksFailed, run_ranks
from ..replay.case import Case
from .scenario import Scenario

if TYPE_CHECKING:
    from ..replay.onebit import OnebitHistory

HAS_ONEBIT = (">=0.12.3,<=0.19.6",)
LARGEST_MOVE = 1.0  # of one weight in one step. The weights themselves are of about this size.
LARGEST_LOSS = math.log(4) / 2  # half that of guessing among four classes


def onebit_case(optimizer: str, freeze: int, **changes: Any) -> Case:
    params = {"var_freeze_step" if optimizer == "ZeroOneAdam" else "freeze_step": freeze}
    fields = {"precision": "fp16", "scale_window": 1000, "steps": 64, **changes}
    return Case(config={"optimizer": {"type": optimizer, "params": params}}, **fields)


def problems_of(histories: list[OnebitHistory], skips: int = 0) -> list[Problem]:
    first, found = histories[0], []
    for step, move in enumerate(first.largest_moves, 1):
        if not move <= LARGEST_MOVE:
            found.append(Problem("update", f"step {step}: a weight moved by {move:.3g}"))
            break
    if not first.loss <= LARGEST_LOSS:
        found.append(Problem("update", f"the loss ends at {first.loss:.3g}"))
    if any(history.skipped_steps != skips for history in histories):
        found.append(Problem("skip", f"the ranks skipped {[each.skipped_steps for each in histories]} steps"))
    if any(history.digests != first.digests for history in histories):
        found.append(Problem("ranks", "the ranks disagree on the weights"))
    if not first.compressions:
        found.append(Problem("update", "compression never started"))
    return found


def _train(case: Case, plugin: Plugin | None) -> tuple[OnebitHistory, Outcome]:
    from ..replay.onebit import OnebitTrainee

    switch_plugin(plugin)
    with captured_messages() as warnings:
        trainee = OnebitTrainee(case)
        history = trainee.train_to(case.steps)
    acted = times_acted(trainee.engine)
    outcome = Outcome(
        digest=history.digests[-1], run=adapters.describe(trainee.adapter), warnings=warnings, acted=acted
    )
    outcome.take_audits(history.audits)
    return history, outcome


def run_onebit(case: Case, plugin: Plugin | None, on_device: bool) -> Outcome:
    try:
        results = run_ranks(_train, case, plugin, ranks=case.ranks, on_device=on_device, reusable=True)
    except RanksFailed as failure:
        return failed_outcome(failure)
    outcome = results[0][1]
    outcome.problems = problems_of([history for history, _ in results])
    outcome.warnings = [text for _, each in results for text in each.warnings]
    return outcome


SCENARIOS = [
    Scenario("onebit-variance", name, case, HAS_ONEBIT, runner=run_onebit, proves="floor")
    for name, case in {
        "adam": onebit_case("OneBitAdam", 10),
        "zero-one-adam": onebit_case("ZeroOneAdam", 1000),
        "lamb": onebit_case("OneBitLamb", 50),
        "lamb-empty-param": onebit_case("OneBitLamb", 50, empty_param=True),
    }.items()
]
