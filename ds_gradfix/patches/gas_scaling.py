"""The loss is divided by the accumulation steps not at all, twice, in part, or against the caller's wish.

We divide it once, at the loss, and switch off each of DeepSpeed's own ways of doing so.
"""

from __future__ import annotations

from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call, Hooks
from ..compat.engines import compiles_reduction
from ..compat.seams import Seam
from ..compat.shadow import shadowed
from ..facts import Run
from .patch import Patch

# Shared by all engines, since one engine's loss can pass through another's output. Autograd has its own threads.
_backwards_under_way: list[Call] = []


def divide_once(backward: Call, optimizer: OptimizerAdapter) -> object:
    engine = optimizer.engine
    if compiles_reduction(engine):
        return backward.proceed()
    steps, override = engine.gradient_accumulation_steps(), engine.scale_wrt_gas
    if steps > 1 and (backward.argument("scale_wrt_gas", True) if override is None else override):
        backward.replace("loss", backward.argument("loss").float() / steps)
        backward.acted()
    backward.replace("scale_wrt_gas", False)
    _backwards_under_way.append(backward)
    try:
        with shadowed(engine, scale_wrt_gas=None):
            return backward.proceed()
    finally:
        _backwards_under_way.remove(backward)


def leave_divided_gradient(divide: Call, optimizer: OptimizerAdapter) -> object:
    """A bare loss.backward() is left to DeepSpeed."""
    return divide.first if _backwards_under_way else divide.proceed()


def hooks_for(run: Run) -> Hooks:
    if run.pipeline:  # earlier stages receive gradients that the last one has divided
        return {Seam.BACKWARD: divide_once, Seam.OUTPUT_GRADIENT: lambda divide, optimizer: divide.first}
    return {Seam.BACKWARD: divide_once, Seam.OUTPUT_GRADIENT: leave_divided_gradient}


PATCH = Patch(
    name="gas-scaling",
    summary="The gradient, or a part of it, is off by the number of accumulation steps.",
    releases=(">=0.16.0",),
    trigger="gradient accumulation",
    needed=lambda run: run.accumulation_steps > 1,
    hooks=hooks_for,
    occasion="the run uses Trainer, no_sync, a pipeline, or a loss term from outside the forward",
)
