"""A warm-up scheduler sets the learning rate only after the first step, which therefore runs at the full one."""

from ..compat import schedules
from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Feature, Harm, Run, Symptom
from .patch import Affected, Patch


def start_low(built: Call, adapter: OptimizerAdapter) -> object:
    if misplaced := schedules.groups_ahead_of_warmup(adapter.engine):
        schedules.set_learning_rates(adapter.engine.scheduler, misplaced)
        built.acted()
    return built.proceed()


def _has(run: Run, *kinds: str) -> bool:
    return run.setting("scheduler.type") in kinds or Feature.OWN_SCHEDULER in (run.features or ())


_HOOKS = [points.BUILT.on(start_low)]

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
            lambda run: _has(run, "WarmupCosineLR") and len(run.initial_lrs) != 1,
            _HOOKS,
            name="later groups",
        ),
    ),
    symptoms=(Symptom.FIRST_LEARNING_RATE,),
    harm=Harm.SLIGHT,
)
