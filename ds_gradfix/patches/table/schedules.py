"""Defects in DeepSpeed's learning-rate schedulers."""

from ...compat.hooks import Call, points
from ...compat.optimizers.adapter import OptimizerAdapter
from ...compat.schedules import DEFAULT_MAX_RATE, without_configured_scheduler
from ...run_info import Feature, Harm, Run
from ..patch import Affected
from .rows import notice, repair, stop


def _has_default_peak(run: Run, kind: str) -> bool:
    is_default = run.setting("scheduler.type") == kind and run.setting("scheduler.params.warmup_max_lr") is None
    return is_default and set(run.initial_lrs) != {DEFAULT_MAX_RATE}


def _count_passed_scheduler(built: Call, adapter: OptimizerAdapter) -> object:
    built.acted(Feature.OWN_SCHEDULER in adapter.engine.features)
    return built.proceed()


ROWS = (
    stop(
        "default-max-rate",
        f"The scheduler replaces the optimizer's learning rates with its documented default of {DEFAULT_MAX_RATE}.",
        'Set "warmup_max_lr" in the scheduler\'s params. It takes one learning rate, or a list with one per group.',
        releases=">=0.12.3",
        runs="WarmupDecayLR without warmup_max_lr",
        when=lambda run: _has_default_peak(run, "WarmupDecayLR"),
        also=(
            Affected(
                (">=0.12.3,<=0.17.1",),
                "WarmupLR without warmup_max_lr",
                lambda run: _has_default_peak(run, "WarmupLR"),
                name="without decay",
            ),
        ),
    ),
    repair(
        "two-schedulers",
        "The config's scheduler is used, and the one that the script passes is dropped.",
        points.BUILT.on(_count_passed_scheduler),
        releases=">=0.12.3,<=0.14.4",
        runs="a scheduler in the config and another from the script",
        when=lambda run: bool(run.setting("scheduler.type")),
        precondition="the script also passes a scheduler",
        around_build=lambda build, engine: without_configured_scheduler(build.config, build.scheduler),
    ),
    notice(
        "onecycle-stairs",
        "OneCycle ignores its stair counts, so the learning rate changes at every step.",
        "Remove the stair counts, or use DeepSpeed 0.19.4 or later.",
        releases=">=0.12.3,<=0.19.3",
        runs="OneCycle with stair counts",
        when=lambda run: any(run.exceeds(f"scheduler.params.cycle_{it}_stair_count", 0) for it in ("first", "second")),
        harm=Harm.SLIGHT,
    ),
)
