"""ZeRO-2 and ZeRO-3 refuse no_sync(). They reduce each micro-batch and sum the results, so it need not do anything."""

from contextlib import nullcontext

from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Harm, Role
from .patch import Affected, Patch


def do_nothing(no_sync: Call, adapter: OptimizerAdapter) -> object:
    no_sync.acted()
    return nullcontext()


PATCH = Patch(
    name="no-sync",
    summary="no_sync() raises an AssertionError.",
    affects=(Affected((">=0.16.0",), "ZeRO-2 or ZeRO-3", lambda run: run.stage >= 2, [points.NO_SYNC.on(do_nothing)]),),
    precondition="the script calls no_sync(), as accelerate to 1.8.0 does when it accumulates",
    requires=(Role.ACCUMULATE,),
    harm=Harm.CRASH,
)
