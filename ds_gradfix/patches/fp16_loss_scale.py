"""Without ZeRO the fp16 loss is never scaled, yet the step divides the gradients by the scale.

DeepSpeed sees a scale of 1 while we apply the real one, so a release that does scale the loss is left right.
"""

from __future__ import annotations

from ..compat.call import Call
from ..compat.half import HalfAdapter
from ..compat.seams import Seam
from ..facts import HALF_FAMILIES
from .patch import Patch


def scale_gradients(backward: Call, optimizer: HalfAdapter) -> object:
    loss, scale = backward.argument("loss"), optimizer.loss_scale
    if not getattr(loss, "requires_grad", False):
        return backward.proceed()
    # Scaling the gradient leaves the value alone, which DeepSpeed logs and returns.
    alias = loss.view_as(loss)
    alias.register_hook(lambda gradient: gradient * scale)
    backward.replace("loss", alias)
    backward.acted()
    with optimizer.loss_scale_hidden():
        return backward.proceed()


def scale_value(scale_loss: Call, optimizer: HalfAdapter) -> object:
    with optimizer.loss_scale_hidden():
        loss = scale_loss.proceed()
    return loss.float() * optimizer.loss_scale


PATCH = Patch(
    name="fp16-loss-scale",
    summary="Gradients are too small by the loss scale, which is 65536 by default.",
    releases=(">=0.18.3",),
    trigger="fp16 without ZeRO",
    needed=lambda run: run.family in HALF_FAMILIES and run.precision == "fp16",
    hooks={Seam.BACKWARD: scale_gradients, Seam.SCALE_LOSS: scale_value},
)
