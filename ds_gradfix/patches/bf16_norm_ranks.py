"""BF16_Optimizer leaves a layer that this rank did not use out of its norm, although other ranks gave it a gradient."""

from __future__ import annotations

from ..compat.bf16 import Bf16Adapter
from ..compat.call import Call
from ..compat.seams import Seam
from ..facts import Family
from .patch import Patch


def count_every_gradient(step: Call, optimizer: Bf16Adapter) -> object:
    if optimizer.count_every_gradient():
        step.acted()
    return step.proceed()


PATCH = Patch(
    name="bf16-norm-ranks",
    summary="The ranks compute different norms, and a layer escapes clipping.",
    releases=(">=0.12.3,<=0.17.5", ">=0.18.5"),
    trigger="BF16_Optimizer",
    needed=lambda run: run.family is Family.BF16,
    hooks={Seam.OPTIMIZER_STEP: count_every_gradient},
    occasion="a layer is used on some ranks only",
)
