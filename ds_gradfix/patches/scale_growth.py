"""DeepSpeed grows the loss scale before it unscales, so that step gets half its gradient."""

from ..compat.hooks import Call, points
from ..compat.hooks.calls import ScaleUpdate
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Harm, Role, Symptom
from .patch import EVERY_RELEASE, Affected, Patch


class _Deferred(list[Call]):
    """These updates of the loss scale wait until the step is over."""


def defer_growth(update_scale: ScaleUpdate, adapter: OptimizerAdapter) -> object:
    if update_scale.overflow or not adapter.step.under_way:
        return update_scale.proceed()  # Nothing will be unscaled.
    update_scale.memory(_Deferred).append(update_scale)
    return None


def grow_after_step(step: Call, adapter: OptimizerAdapter) -> object:
    deferred = step.memory(_Deferred)
    try:
        return step.proceed()
    finally:
        while deferred:
            deferred.pop().proceed()
            if adapter.loss_scale != adapter.step.loss_scale:
                adapter.rescaled(adapter.loss_scale / adapter.step.loss_scale)
                step.acted()


PATCH = Patch(
    name="scale-growth",
    summary="The gradient is halved in each step in which the fp16 loss scale grows.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "fp16 with a dynamic loss scale",
            lambda run: run.dynamic_loss_scale,
            [points.OPTIMIZER_STEP.on(grow_after_step), points.UPDATE_SCALE.on(defer_growth)],
        ),
    ),
    provides=(Role.DEFER_GROWTH,),
    wraps=(Role.UPDATE_SCALE,),
    symptoms=(Symptom.SCALE,),
    harm=Harm.SLIGHT,
)
