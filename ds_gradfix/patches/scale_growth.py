"""DeepSpeed grows the loss scale before it unscales, so that step gets half its gradient."""

from __future__ import annotations

from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call
from ..compat.seams import Seam
from .patch import EVERY_RELEASE, Patch


class _Deferred(list[Call]):
    pass


def defer_growth(update_scale: Call, optimizer: OptimizerAdapter) -> object:
    if update_scale.first or not optimizer.stepping:
        return update_scale.proceed()  # an overflow; nothing will be unscaled
    update_scale.memory(_Deferred).append(update_scale)
    return None


def grow_after_step(step: Call, optimizer: OptimizerAdapter) -> object:
    deferred = step.memory(_Deferred)
    try:
        return step.proceed()
    finally:
        while deferred:
            deferred.pop().proceed()
            if optimizer.loss_scale != optimizer.step_scale:
                optimizer.rescaled(optimizer.loss_scale / optimizer.step_scale)
                step.acted()


PATCH = Patch(
    name="scale-growth",
    summary="The step on which the fp16 loss scale grows is halved.",
    releases=EVERY_RELEASE,
    trigger="fp16 with a dynamic loss scale",
    needed=lambda run: run.dynamic_loss_scale,
    hooks={Seam.OPTIMIZER_STEP: grow_after_step, Seam.UPDATE_SCALE: defer_growth},
)
