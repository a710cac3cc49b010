"""The loss is divided by the accumulation steps not at all, twice, in part, or against the caller's wish.

We divide it once, at the loss, and switch off each of DeepSpeed's own ways of doing so.
"""

from __future__ import annotations

from ..compat import seams
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call
from ..compat.calls import (
    Backward,
    OutputGradient,
)
from ..facts import Job, Symptom
from .patch import Affected, Patch

# Shared by all engines, since one engine's loss can pass through another's output. Autograd has its own threads.
_backwards_under_way: list[Call] = []


def divide_once(backward: Backward, adapter: OptimizerAdapter) -> object:
    engine = adapter.engine
    if engine.compiles_reduction:
        return backward.proceed()
    steps, override = engine.accumulation_steps, engine.division_override
    if backward.divides if override is None else override:
        backward.loss = backward.loss.float() / steps
        backward.acted()
    backward.divides = False
    _backwards_under_way.append(backward)
    try:
        with engine.without_division_override():
            return backward.proceed()
    finally:
        _backwards_under_way.remove(backward)


def leave_divided_gradient(divide: OutputGradient, adapter: OptimizerAdapter) -> object:
    """A bare loss.backward() is left to DeepSpeed. In a pipeline, the last stage has divided for all."""
    return divide.gradient if _backwards_under_way or adapter.engine.is_pipeline else divide.proceed()


PATCH = Patch(
    name="gas-scaling",
    summary="The gradient, or a part of it, is off by the number of accumulation steps.",
    affects=(
        Affected(
            (">=0.16.0",),
            "gradient accumulation",
            lambda run: run.accumulation_steps > 1,
            [seams.BACKWARD.on(divide_once), seams.OUTPUT_GRADIENT.on(leave_divided_gradient)],
        ),
    ),
    occasion="the run uses Trainer, no_sync, a pipeline, or a loss term from outside the forward",
    does=(Job.DIVIDE_LOSS,),
    symptoms=(Symptom.ACCUMULATION_COUNT, Symptom.MICRO_BATCHES),
)
