"""bf16 without ZeRO goes to the fp16 wrappers, which the engine then treats as if they were BF16_Optimizer.

They keep a loss scale, are never asked to clear the gradients, and are left out of checkpoints.
"""

from __future__ import annotations

from typing import Any

from .. import messages
from ..compat.call import Call
from ..compat.half import HalfAdapter
from ..compat.seams import Seam
from ..compat.shadow import shadowed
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


def save_state(save: Call, optimizer: HalfAdapter) -> object:
    with optimizer.checkpointed_like_fp16():
        return save.proceed()


def load_state(load: Call, optimizer: HalfAdapter) -> object:
    """Without it, the first step puts back the weights that the model was built with."""
    load_state_dict, loaded = optimizer.optimizer.load_state_dict, []

    def load_if_saved(state: object, *args: object, **kwargs: object) -> None:
        if state is None:
            messages.warn(
                "This checkpoint has no optimizer state, as stock leaves it out. The optimizer starts afresh."
            )
        else:
            loaded.append(load_state_dict(state, *args, **kwargs))

    with optimizer.checkpointed_like_fp16(), shadowed(optimizer.optimizer, load_state_dict=load_if_saved):
        result: Any = without_loss_scale(load, optimizer)
    if result[0] is not None and not loaded:
        optimizer.copy_weights_to_masters()
    return result


PATCH = Patch(
    name="bf16-stage0",
    summary="Gradients pile up from step to step or are divided by 65536, and a resume loses the weights.",
    releases=(">=0.17.6,<=0.18.5",),
    trigger="bf16 that ends up in an fp16 wrapper",
    needed=lambda run: run.family in HALF_FAMILIES and run.precision == "bf16",
    hooks={
        Seam.MODEL_STEP: clear_gradients,
        Seam.OPTIMIZER_INIT: without_loss_scale,
        Seam.SAVE_CHECKPOINT: save_state,
        Seam.LOAD_CHECKPOINT: load_state,
    },
)
