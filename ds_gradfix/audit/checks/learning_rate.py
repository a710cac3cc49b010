"""The rate link: each group's learning rate in force is the one that the scheduler reports."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

from ...compat import schedules
from ...compat.optimizers.adapter import OptimizerAdapter
from ...run_info import Symptom
from ..record import AuditReport, Discrepancy

LINK = "rate"


def _scheduler_and_groups(adapter: OptimizerAdapter) -> tuple[Any, Any]:
    scheduler = adapter.engine.scheduler or (adapter.training_loop and adapter.training_loop.scheduler)
    return scheduler, getattr(getattr(scheduler, "optimizer", None), "param_groups", None)


def is_cut_off(adapter: OptimizerAdapter) -> bool:
    """The rates then part once the schedule moves, which may be long after the last audited step."""
    its_groups = _scheduler_and_groups(adapter)[1]
    return its_groups is not None and any(map(operator.is_not, its_groups, adapter.inner.param_groups))


def judge_rate(adapter: OptimizerAdapter, names: Callable[[], Mapping[Any, str]], report: AuditReport) -> None:
    """Ahead of the step, on this rank alone."""
    report.links.append(LINK)
    (scheduler, its_groups), groups = _scheduler_and_groups(adapter), adapter.inner.param_groups
    if its_groups is None:
        report.not_judged[LINK] = "the engine was given no scheduler with an optimizer"
        return
    if fault := _ahead_of_warmup(adapter, names):
        report.faults.append(fault)
        return
    # get_last_lr() raises for some of DeepSpeed's own before their first step.
    last = getattr(scheduler, "_last_lr", None)
    reported = last or [group.get("lr") for group in its_groups]
    kept = {id(group) for group in groups} | {id(group) for group in its_groups if group.get("params")}
    if len(reported) == len(its_groups):  # DeepSpeed drops empty groups, but not from an optimizer that was replaced
        reported = [rate for rate, group in zip(reported, its_groups) if id(group) in kept]
    its_groups = [group for group in its_groups if id(group) in kept]
    in_force = [group.get("lr") for group in groups]
    if len(reported) != len(in_force) or any(each is None or callable(each) for each in (*reported, *in_force)):
        report.not_judged[LINK] = "the scheduler does not report a rate for each group"
        return
    differing = [
        index
        for index, rates in enumerate(zip(reported, in_force))
        if not math.isclose(*map(float, rates), rel_tol=1e-6)
    ]
    cut_off = [index for index in differing if index >= len(its_groups) or its_groups[index] is not groups[index]]
    if cut_off:
        first = cut_off[0]
        headline = (
            f"group {first} is stepped at a rate of {float(in_force[first]):.4g}, "
            f"but the scheduler reports {float(reported[first]):.4g}."
        )
        explanation = "The scheduler holds the groups of another optimizer. Build it for the one that the engine steps."
        report.faults.append(
            Discrepancy(LINK, Symptom.RATE, _in_groups(adapter, names(), cut_off), headline, explanation)
        )
    elif differing:  # as in plain PyTorch, the later write wins
        report.not_judged[LINK] = "the script or a load has set a rate over the scheduler's"
    elif not last:
        report.not_judged[LINK] = "the scheduler has not reported a rate yet"


def _ahead_of_warmup(adapter: OptimizerAdapter, names: Callable[[], Mapping[Any, str]]) -> Discrepancy | None:
    """A scheduler that has set no rate for a group leaves it at the optimizer's own."""
    its_groups, own_rates = _scheduler_and_groups(adapter)[1], dict(enumerate(adapter.engine.initial_lrs()))
    unset = {
        index: rate
        for index, rate in schedules.groups_ahead_of_warmup(adapter.engine).items()
        if rate < float(its_groups[index]["lr"]) == own_rates.get(index)
    }
    if not unset:
        return None
    first, rate = next(iter(unset.items()))
    headline = f"group {first} is stepped at a rate of {own_rates[first]:.4g}, but its warm-up starts at {rate:.4g}."
    explanation = "The scheduler sets that group's rate only after the first step."
    return Discrepancy(LINK, Symptom.FIRST_RATE, _in_groups(adapter, names(), unset), headline, explanation)


def _in_groups(adapter: OptimizerAdapter, names: Mapping[Any, str], groups: Container[Any]) -> list[str]:
    count = len(adapter.inner.param_groups)
    return [name for param, name in names.items() if adapter.group_given_by_script(param, count) in groups]
