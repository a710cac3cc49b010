"""Without warmup_max_lr, WarmupLR should rise to each group's own learning rate. It takes the first group's."""

from ..compat.hooks import process
from ..compat.hooks.process_calls import BuildWarmup
from ..run_info import Run
from ..utils.introspection import learning_rate_of
from .patch import Affected, Patch


def rise_to_own_rates(build: BuildWarmup, scheduler: object) -> object:
    """This covers a scheduler that the script builds, as well as the config's."""
    if build.peak is None:
        rates = list(map(learning_rate_of, getattr(build.optimizer, "param_groups", ())))
        if len(set(rates)) > 1:
            build.peak = rates
            build.acted()
    return build.proceed()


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
        ),
    ),
    precondition="the groups have different learning rates",
    process_hooks=(process.BUILD_WARMUP.on(rise_to_own_rates),),
    alters_resume="Each group now runs at its own learning rate, and no longer at the first group's.",
)
