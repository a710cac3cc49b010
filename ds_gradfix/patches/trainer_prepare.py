"""One version of Trainer builds the engine only if the scheduler is DeepSpeed's to build.

There is no engine yet whose hooks could act, so the integration that requires this patch's role does the work.
"""

from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Harm, Role, Run
from .patch import EVERY_RELEASE, Affected, Patch


def count(built: Call, adapter: OptimizerAdapter) -> object:
    built.acted()
    return built.proceed()


def _builds_own_scheduler(run: Run) -> bool:
    is_stock_trainer = run.framework is not None and run.framework.is_trainer and not run.framework.own_loop
    return is_stock_trainer and "scheduler" not in run.config and "optimizer" not in run.config


PATCH = Patch(
    name="trainer-prepare",
    summary="Trainer builds no engine, and the first backward raises an AttributeError.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "Trainer, with no scheduler and no optimizer in DeepSpeed's config",
            _builds_own_scheduler,
            [points.BUILT.on(count)],
            libraries=("transformers==5.1.0",),
        ),
    ),
    provides=(Role.PREPARE,),
    harm=Harm.CRASH,
)
