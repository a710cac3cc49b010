"""FP16_Optimizer.step returns before the update on every step, or crashes because it has no timers."""

from ..compat.hooks import Call, points
from ..compat.optimizers.half import FusedAdapter
from ..run_info import Family, Harm, Role, Symptom
from .patch import Affected, Patch


def update_on_good_step(step: Call, adapter: FusedAdapter) -> object:
    step.acted(adapter.supply_timers() and adapter.lowest_loss_scale is None)
    if not adapter.may_return_early:
        return step.proceed()
    overflow = adapter.scan_for_overflow()
    with adapter.scan_answered(overflow):
        if overflow:
            return step.proceed()  # After an overflow, the early return is right.
        with adapter.overflow_branch_bypassed():
            result = step.proceed()
    adapter.update_scale(False)  # The bypassed branch also holds this call.
    step.acted()
    return result


_HOOKS = [points.OPTIMIZER_STEP.on(update_on_good_step, only=FusedAdapter)]

PATCH = Patch(
    name="fp16-early-return",
    summary="FP16_Optimizer never updates the weights, or crashes with a static loss scale.",
    affects=(
        Affected(
            (">=0.17.6,<=0.18.1",),
            "fp16 without ZeRO, with FusedAdam or a 1-bit Adam",
            lambda run: run.family is Family.FUSED and run.precision == "fp16",
            _HOOKS,
            name="early return",
        ),
        Affected(
            (">=0.12.3,<=0.17.0",),
            "FP16_Optimizer with a static loss scale",
            lambda run: run.family is Family.FUSED and run.precision == "fp16" and not run.dynamic_loss_scale,
            _HOOKS,
            name="no timers",
        ),
    ),
    provides=(Role.UPDATE_SCALE,),
    symptoms=(Symptom.MISSING,),
    harm=Harm.RUIN,
)
