"""ZeRO-2 and ZeRO-3 refuse no_sync(). They reduce each micro-batch and sum the results, so it need not do anything."""

from contextlib import nullcontext

from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Harm, Role, Run
from .patch import EVERY_RELEASE, Affected, Patch


def do_nothing(no_sync: Call, adapter: OptimizerAdapter) -> object:
    no_sync.acted()
    return nullcontext()


def _accumulates(run: Run) -> bool:
    """This holds only for a config. A live run may have a single rank, where accelerate does not call no_sync()."""
    return run.features is None and run.framework is not None and run.accumulation_steps > 1


PATCH = Patch(
    name="no-sync",
    summary="no_sync() raises an AssertionError.",
    affects=(Affected((">=0.16.0",), "ZeRO-2 or ZeRO-3", lambda run: run.stage >= 2, [points.NO_SYNC.on(do_nothing)]),),
    precondition="the script calls no_sync(), as accelerate to 1.8.0 does when it accumulates",
    requires=(Role.ACCUMULATE,),
    harm=Harm.CRASH,
    always_affects=(
        Affected(
            EVERY_RELEASE,
            "Trainer with accumulation",
            lambda run: _accumulates(run) and run.under_trainer,
            libraries=("transformers<=4.47.0", "accelerate<=1.8.0"),
        ),
    ),
    often_affects=(
        Affected(
            EVERY_RELEASE,
            "the loop uses accelerator.accumulate()",
            lambda run: _accumulates(run) and not run.under_trainer,
            libraries=("accelerate<=1.8.0",),
        ),
    ),
)
