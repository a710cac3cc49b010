"""Settings of Trainer's that a section of DeepSpeed's config silently replaces."""

import re

from ...run_info import Run
from ..patch import EVERY_RELEASE, Affected
from .rows import stop

# For each of DeepSpeed's schedules, these values of lr_scheduler_type mean the same.
SAME_SHAPE = {
    "WarmupLR": ("constant", "constant_with_warmup"),
    "WarmupDecayLR": ("linear",),
    "WarmupCosineLR": ("cosine", "cosine_with_min_lr"),
}
_TRAINER = ("transformers",)


def _loses_schedule(run: Run) -> bool:
    kind, asked = run.setting("scheduler.type"), run.framework.schedule if run.framework else ""
    return bool(kind and asked) and asked not in SAME_SHAPE.get(str(kind), ())


def _loses_rates(run: Run) -> bool:
    has_one_peak = isinstance(run.setting("scheduler.params.warmup_max_lr"), (int, float))
    return run.under_trainer and has_one_peak and len(set(run.initial_lrs)) > 1


def _loses_algorithm(run: Run) -> bool:
    """AdamW in any variant is taken for the default. Paging and quantised state only save memory."""
    kind, asked = run.setting("optimizer.type"), run.framework.optim if run.framework else ""
    algorithm = re.sub(r"^paged_|_(8|32)bit$", "", asked)
    return bool(kind and asked) and not algorithm.startswith("adamw") and algorithm != str(kind).lower()


ROWS = (
    stop(
        "trainer-scheduler",
        "The config's \"scheduler\" section replaces Trainer's lr_scheduler_type, and the groups' own learning rates.",
        "Delete that section to use Trainer's scheduler.",
        releases=EVERY_RELEASE[0],
        runs="Trainer with an lr_scheduler_type, and another scheduler in the config",
        when=_loses_schedule,
        libraries=_TRAINER,
        also=(
            Affected(
                EVERY_RELEASE,
                "Trainer with several learning rates, and one warmup_max_lr in the config",
                _loses_rates,
                name="rates",
                libraries=_TRAINER,
            ),
        ),
    ),
    stop(
        "trainer-optimizer",
        "The config's \"optimizer\" section replaces the algorithm that Trainer's optim asks for.",
        "Delete that section to use Trainer's optimizer.",
        releases=EVERY_RELEASE[0],
        runs="Trainer with an optim, and another optimizer in the config",
        when=_loses_algorithm,
        libraries=_TRAINER,
    ),
)
