"""Checks that each group is stepped at the learning rate that the scheduler reports."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Container, Mapping
from typing import Any

from ...compat import schedules
from ...run_info import Symptom
from ...step import Step
from ...utils.types import Tensor
from ..audited_step import AuditedStep
from ..capture.window import Doubt
from ..record import AuditReport, Discrepancy
from .base import Check


class LearningRateCheck(Check):
    """It looks before the step, on this rank alone. Its verdict is a fault, a reason not to judge, or None."""

    name = "rate"

    def reset(self) -> None:
        self._verdict: Discrepancy | str | None = Doubt.INTERRUPTED.value

    def before_step(self, audited: AuditedStep) -> None:
        self._verdict = self._compare(audited.names)

    def judge(self, audited: AuditedStep, step: Step, report: AuditReport) -> None:
        report.checks.append(self.name)
        if isinstance(self._verdict, Discrepancy):
            report.faults.append(self._verdict)
        elif self._verdict is not None:
            report.not_judged[self.name] = self._verdict

    def before_unaudited_step(self) -> Discrepancy | None:
        """A scheduler with other groups shows only once the schedule moves, which may be long after the last audit."""
        its_groups = self._scheduler_and_groups()[1]
        if its_groups is None or all(map(operator.is_, its_groups, self.adapter.inner.param_groups)):
            return None
        if (self.name, Symptom.LEARNING_RATE) in self.host.reported:
            return None
        verdict = self._compare(None)
        return verdict if isinstance(verdict, Discrepancy) else None

    def _scheduler_and_groups(self) -> tuple[Any, Any]:
        loop = self.adapter.training_loop
        scheduler = self.adapter.engine.scheduler or (loop and loop.scheduler)
        return scheduler, getattr(getattr(scheduler, "optimizer", None), "param_groups", None)

    def _compare(self, names: Mapping[Tensor, str] | None) -> Discrepancy | str | None:
        (scheduler, its_groups), groups = self._scheduler_and_groups(), self.adapter.inner.param_groups
        if its_groups is None:
            return "the engine was given no scheduler with an optimizer"
        if fault := self._judge_count_of_rates(scheduler, its_groups, names) or self._judge_start_of_warmup(names):
            return fault
        # get_last_lr() raises for some of DeepSpeed's own schedulers before their first step.
        last = getattr(scheduler, "_last_lr", None)
        reported = last or [group.get("lr") for group in its_groups]
        kept = self._kept(its_groups)
        if len(reported) == len(its_groups):
            reported = [rate for rate, group in zip(reported, its_groups) if id(group) in kept]
        its_groups = [group for group in its_groups if id(group) in kept]
        in_force: list[Any] = [group.get("lr") for group in groups]
        if len(reported) != len(in_force) or any(each is None or callable(each) for each in (*reported, *in_force)):
            return "the scheduler does not report a learning rate for each group"
        differing = [
            index
            for index, rates in enumerate(zip(reported, in_force))
            if not math.isclose(*map(float, rates), rel_tol=1e-6)
        ]
        if lost := [index for index in differing if index >= len(its_groups) or its_groups[index] is not groups[index]]:
            if self._is_for_second_optimizer(scheduler):
                return "the scheduler drives another optimizer, which the script may step itself"
            headline = (
                f"group {lost[0]} is stepped at a learning rate of {float(in_force[lost[0]]):.4g}, "
                f"but the scheduler reports {float(reported[lost[0]]):.4g}."
            )
            advice = "The scheduler holds the groups of another optimizer. Build it for the one that the engine steps."
            low, high = sorted(abs(float(rates[lost[0]])) for rates in (in_force, reported))
            size = 1 - low / high if scheduler is self.adapter.engine.scheduler else 0.0  # A loop may have several.
            return Discrepancy(self.name, Symptom.LEARNING_RATE, self._names_in(lost, names), headline, advice, size)
        if differing:  # As in plain PyTorch, the later write wins.
            return "the script or a load has overwritten the scheduler's learning rate"
        return None if last else "the scheduler has not reported a learning rate yet"

    def _is_for_second_optimizer(self, scheduler: Any) -> bool:
        """That is one for other parameters, or one that the engine's optimizer wraps."""
        inner, other = self.adapter.inner, scheduler.optimizer
        own = {*self.host.names(), *self.adapter.masters()}
        its = (param for group in other.param_groups for param in group.get("params", ()))
        return other is not inner and (own.isdisjoint(its) or any(each is other for each in vars(inner).values()))

    def _judge_count_of_rates(
        self, scheduler: Any, its_groups: list[dict[str, Any]], names: Mapping[Tensor, str] | None
    ) -> Discrepancy | None:
        """A scheduler hands out its learning rates by position. The script may mean what it adds after the build."""
        groups, count = self.adapter.inner.param_groups, schedules.count_of_rates(scheduler)
        built = min(len(groups), len(self.adapter.engine.initial_lrs()))
        peaks, own = list(getattr(scheduler, "base_lrs", None) or ()), [group.get("initial_lr") for group in its_groups]
        if count is not None and count < built:
            wrong, outcome = list(range(count, built)), "does not follow the schedule"
        elif len(peaks) > len(own) and all(each in peaks for each in own):  # DeepSpeed has dropped an empty group.
            wrong = [index for index, (peak, its) in enumerate(zip(peaks, own)) if peak != its]
            count, outcome = len(peaks), "gets the learning rate of another"
        else:
            return None
        if not wrong:
            return None
        headline = f"of {len(groups)} groups, group {wrong[0]} {outcome}, since the scheduler counts {count}."
        advice = "Build the scheduler for the groups that the engine steps."
        return Discrepancy(self.name, Symptom.LEARNING_RATE, self._names_in(wrong, names), headline, advice)

    def _kept(self, its_groups: list[dict[str, Any]]) -> set[int]:
        """Returns the ids of the groups that DeepSpeed has not dropped as empty. A scheduler may still have those."""
        return {*map(id, self.adapter.inner.param_groups), *(id(each) for each in its_groups if each.get("params"))}

    def _judge_start_of_warmup(self, names: Mapping[Tensor, str] | None) -> Discrepancy | None:
        """A scheduler that has not set a group's learning rate leaves it at the optimizer's own."""
        engine = self.adapter.engine
        if not schedules.is_unstarted_warmup(engine.scheduler):
            return None
        if engine.section("scheduler").get("params", {}).get("warmup_num_steps") == 0:
            return None  # Trainer fills that in where there is to be no warm-up.
        # A copy of the scheduler is asked where it starts, so that this does not rest on what the patch takes it to be.
        started = copy.copy(engine.scheduler)
        started.last_batch_iteration = 0
        kept = self._kept(its_groups := started.optimizer.param_groups)
        starts = ((float(group["lr"]), low) for group, low in zip(its_groups, started.get_lr()) if id(group) in kept)
        groups = enumerate(zip(starts, engine.initial_lrs()))
        unset = {index: (own, low) for index, ((rate, low), own) in groups if low < rate == own}
        if not unset:
            return None
        first, (own, low) = next(iter(unset.items()))
        headline = (
            f"group {first} is stepped at a learning rate of {own:.4g}, but its warm-up starts at {float(low):.4g}."
        )
        explanation = "The scheduler sets that group's learning rate only after the first step."
        return Discrepancy(self.name, Symptom.FIRST_LEARNING_RATE, self._names_in(unset, names), headline, explanation)

    def _names_in(self, groups: Container[int | None], names: Mapping[Tensor, str] | None) -> list[str]:
        count, names = len(self.adapter.inner.param_groups), names or self.host.names()
        return [name for param, name in names.items() if self.adapter.group_given_by_script(param, count) in groups]
