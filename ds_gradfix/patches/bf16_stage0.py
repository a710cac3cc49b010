"""bf16 without ZeRO goes to the fp16 wrappers, which keep a loss scale and are never asked to clear the gradients."""

from __future__ import annotations

from ..compat.call import Call
from ..compat.half import HalfAdapter
from ..compat.seams import Seam
from ..facts import HALF_FAMILIES
from .patch import Patch


def clear_gradients(step: Call, optimizer: HalfAdapter) -> object:
    result = step.proceed()
    optimizer.optimizer.zero_grad()
    step.acted()
    return result


def without_loss_scale(build_or_load: Call, optimizer: HalfAdapter) -> object:
    result = build_or_load.proceed()
    if optimizer.turn_off_loss_scale():
        build_or_load.acted()
    return result


PATCH = Patch(
    name="bf16-stage0",
    summary="Gradients pile up from step to step, or are divided by 65536.",
    releases=(">=0.17.6,<=0.18.5",),
    trigger="bf16 that ends up in an fp16 wrapper",
    needed=lambda run: run.family in HALF_FAMILIES and run.precision == "bf16",
    hooks={
        Seam.MODEL_STEP: clear_gradients,
        Seam.OPTIMIZER_INIT: without_loss_scale,
        Seam.LOAD_CHECKPOINT: without_loss_scale,
    },
)
