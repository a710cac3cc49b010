"""The loss is divided by the accumulation steps not at all, twice, in part, or against the caller's wish.

We divide it once, at the loss, and switch off each of DeepSpeed's own ways of doing so.
"""

from ..compat.hooks import Call, points
from ..compat.hooks.calls import Backward, OutputGradient
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Feature, Role, Symptom
from .patch import Affected, Patch

# All engines share this, since one engine's loss can pass through another's output. Autograd has its own threads.
_backwards_under_way: list[Call] = []


def divide_once(backward: Backward, adapter: OptimizerAdapter) -> object:
    engine = adapter.engine
    if engine.compiles_reduction:
        return backward.proceed()
    if backward.is_wrapped and backward.divides and engine.reduces_this_backward:
        return backward.proceed()  # The wrapper may add to the loss, and every release divides such a call.
    override = engine.division_override
    divides = backward.divides if override is None else override
    if divides:
        loss = backward.loss.float() if engine.has_old_backward else backward.loss
        backward.loss = loss / engine.accumulation_steps
    backward.divides = False
    with engine.without_division_override():
        return mark_backward(backward, adapter)


def mark_backward(backward: Backward, adapter: OptimizerAdapter) -> object:
    """The loss is already divided correctly, so no engine that this backward passes through may divide again."""
    _backwards_under_way.append(backward)
    try:
        return backward.proceed()
    finally:
        _backwards_under_way.remove(backward)


def leave_divided_gradient(divide: OutputGradient, adapter: OptimizerAdapter) -> object:
    """A bare loss.backward() is left to DeepSpeed. In a pipeline, the last stage has divided for all stages."""
    return divide.gradient if _backwards_under_way or adapter.engine.is_pipeline else divide.proceed()


PATCH = Patch(
    name="gas-scaling",
    summary="The gradient, or a part of it, is off by the number of accumulation steps.",
    precaution=True,
    affects=(
        Affected(
            (">=0.16.0",),
            "gradient accumulation",
            lambda run: run.accumulation_steps > 1,
            [points.BACKWARD.on(divide_once), points.OUTPUT_GRADIENT.on(leave_divided_gradient)],
        ),
        Affected(
            (">=0.18.3,<=0.19.5",),
            "a loss that passes through a second engine that accumulates",
            lambda run: run.accumulation_steps == 1,
            [points.BACKWARD.on(mark_backward)],
            name="second engine",
            feature=Feature.OTHER_ENGINE,
        ),
    ),
    precondition="the script passes scale_wrt_gas=False, or has no_sync, a pipeline or a loss term outside the forward",
    provides=(Role.DIVIDE_LOSS,),
    symptoms=(Symptom.ACCUMULATION_COUNT, Symptom.MICRO_BATCHES),
    always_affects=(
        Affected((">=0.16.0,<=0.19.2",), "a pipeline", lambda run: run.pipeline and run.accumulation_steps > 1),
        Affected(
            ("==0.18.3",),
            "Trainer",
            lambda run: run.under_trainer and run.accumulation_steps > 1,
            libraries=("transformers>=4.49",),
        ),
    ),
)
