"""A warm-up sets its first rate only after the first step, which therefore runs at the optimizer's full one."""

from __future__ import annotations

from ..compat import schedules, seams
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call
from ..facts import Harm, Run, Trait
from .patch import Affected, Patch


def start_low(built: Call, adapter: OptimizerAdapter) -> object:
    scheduler = adapter.engine.scheduler
    # Trainer fills in 0 steps where there is to be no warm-up.
    wanted = adapter.engine.section("scheduler").get("params", {}).get("warmup_num_steps") != 0
    if wanted and schedules.is_unstarted_warmup(scheduler) and schedules.put_first_rates_in_force(scheduler):
        built.acted()
    return built.proceed()


def _has(run: Run, *kinds: str) -> bool:
    return run.setting("scheduler.type") in kinds or Trait.OWN_SCHEDULER in (run.traits or ())


_HOOKS = [seams.BUILT.on(start_low)]

PATCH = Patch(
    name="warmup-start",
    summary="The first step runs at the full learning rate, before the warm-up.",
    affects=(
        Affected(
            (">=0.12.3,<=0.15.2",),
            "one of DeepSpeed's Warmup schedulers",
            lambda run: _has(run, *schedules.WARMUPS),
            _HOOKS,
            name="all groups",
        ),
        Affected(
            (">=0.12.3,<=0.18.9",),
            "WarmupCosineLR with several groups",
            lambda run: _has(run, "WarmupCosineLR") and len(run.first_rates) != 1,
            _HOOKS,
            name="later groups",
        ),
    ),
    harm=Harm.SLIGHT,
)
