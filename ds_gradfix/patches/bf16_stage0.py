"""bf16 without ZeRO goes to the fp16 wrappers, which the engine then treats as if they were BF16_Optimizer.

They keep a loss scale, are never asked to clear the gradients, and are left out of checkpoints.
"""

from ..compat.hooks import Call, points
from ..compat.hooks.calls import Load
from ..compat.optimizers import master_weights
from ..compat.optimizers.half import HalfAdapter
from ..run_info import HALF_FAMILIES, Family, Harm, Symptom
from .patch import Affected, Patch


def clear_gradients(step: Call, adapter: HalfAdapter) -> object:
    result = step.proceed()
    step.acted(any(param.grad is not None for param in adapter.parameters()))
    adapter.clear_gradients()
    return result


def without_loss_scale(build_or_load: Call, adapter: HalfAdapter) -> object:
    result = build_or_load.proceed()
    if adapter.turn_off_loss_scale():
        build_or_load.acted(not adapter.engine.has_old_backward)  # Those releases also apply the scale, so it cancels.
    return result


def save_state(save: Call, adapter: HalfAdapter) -> object:
    with adapter.checkpointed_like_fp16():
        return save.proceed()


def load_state(load: Load, adapter: HalfAdapter) -> object:
    """Without the wrapper's state, the first step puts back the weights that the model was built with."""
    with adapter.checkpointed_like_fp16(), adapter.missing_state_tolerated() as found:
        result = without_loss_scale(load, adapter)
    if not all(found):
        adapter.engine.warn(
            "Stock DeepSpeed saved this checkpoint with no optimizer state, so the optimizer starts afresh."
        )
    if load.found_checkpoint(result) and not any(found):
        master_weights.follow_weights(adapter)
    return result


PATCH = Patch(
    name="bf16-stage0",
    summary="Gradients pile up from step to step or are divided by 65536, and a resume loses the weights.",
    affects=(
        Affected(
            (">=0.17.6,<=0.18.5",),
            "bf16 under FP16_Optimizer or FP16_UnfusedOptimizer",
            lambda run: run.family in HALF_FAMILIES and run.precision == "bf16",
            [
                points.MODEL_STEP.on(clear_gradients, only=HalfAdapter),
                points.OPTIMIZER_INIT.on(without_loss_scale, only=HalfAdapter),
                points.SAVE_CHECKPOINT.on(save_state, only=HalfAdapter),
                points.LOAD_CHECKPOINT.on(load_state, only=HalfAdapter),
            ],
        ),
    ),
    symptoms=(Symptom.LOSS_SCALE, Symptom.STALE, Symptom.RESUME),
    harm=Harm.RUIN,
    always_affects=(Affected((">=0.18.0",), "the unfused wrapper", lambda run: run.family is Family.UNFUSED),),
)
