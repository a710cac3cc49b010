"""FP16_Optimizer.step returns before the update on every step, or crashes for want of timers."""

from __future__ import annotations

from ..compat.call import Call
from ..compat.half import FusedAdapter
from ..compat.seams import Seam
from ..facts import Family
from .patch import Patch


def update_on_good_step(step: Call, optimizer: FusedAdapter) -> object:
    if optimizer.supply_timers():
        step.acted()
    if not optimizer.may_return_early:
        return step.proceed()
    overflow = optimizer.scan_for_overflow()
    with optimizer.scan_answered(overflow):
        if overflow:
            return step.proceed()  # here the early return is right
        with optimizer.overflow_branch_bypassed():
            result = step.proceed()
    optimizer.update_scale(False)  # the bypassed branch holds this call too
    step.acted()
    return result


PATCH = Patch(
    name="fp16-early-return",
    summary="FP16_Optimizer never updates the weights, or crashes with a static loss scale.",
    releases=(">=0.12.3,<=0.17.0", ">=0.17.6,<=0.18.1"),
    trigger="fp16 without ZeRO, with FusedAdam or a 1-bit Adam",
    needed=lambda run: (
        run.family is Family.FUSED and run.precision == "fp16" and (run.on(">=0.17.6") or not run.dynamic_loss_scale)
    ),
    hooks={Seam.OPTIMIZER_STEP: update_on_good_step},
)
