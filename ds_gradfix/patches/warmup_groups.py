"""Without warmup_max_lr, WarmupLR should rise to each group's own learning rate. It takes the first group's."""

from ..compat import schedules
from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Run
from .patch import Affected, Patch


def rise_to_own_rates(built: Call, adapter: OptimizerAdapter) -> object:
    scheduler, rates = adapter.engine.scheduler, adapter.engine.initial_lrs()
    took_first = schedules.is_unstarted_warmup(scheduler) and schedules.peak_rates(scheduler) == {rates[0]}
    if took_first and schedules.set_peak_rates(scheduler, rates):
        built.acted()
    return built.proceed()


def _inherits_rates(run: Run) -> bool:
    has_no_peak = run.setting("scheduler.type") == "WarmupLR" and run.setting("scheduler.params.warmup_max_lr") is None
    return has_no_peak and len(set(run.initial_lrs)) != 1


PATCH = Patch(
    name="warmup-groups",
    summary="Every parameter group is trained at the first group's learning rate.",
    affects=(
        Affected(
            (">=0.17.2,<=0.19.3",),
            "WarmupLR without warmup_max_lr, and groups with their own learning rates",
            _inherits_rates,
            [points.BUILT.on(rise_to_own_rates)],
        ),
    ),
    precondition="the groups have different learning rates",
    alters_resume="Each group now runs at its own learning rate, and no longer at the first group's.",
)
