"""The framework has averaged the loss over the accumulation window, and DeepSpeed divides it again."""

from __future__ import annotations

from ..compat import seams
from ..compat.adapter import OptimizerAdapter
from ..compat.calls import Backward
from ..facts import Job, Run, Symptom
from .patch import EVERY_RELEASE, Affected, Patch


def leave_averaged_loss(backward: Backward, adapter: OptimizerAdapter) -> object:
    if backward.divides and adapter.driver is not None and adapter.driver.has_averaged(backward.loss, adapter.engine):
        backward.divides = False
        backward.acted()
    return backward.proceed()


def _accumulates(run: Run, is_trainer: bool, own_step: bool = False) -> bool:
    framework = run.framework
    if framework is None or run.accumulation_steps == 1:
        return False
    return framework.is_trainer == is_trainer and (framework.own_step or not own_step)


PATCH = Patch(
    name="double-division",
    summary="The gradient and its norm are too small by the number of accumulation steps.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "Trainer",
            lambda run: _accumulates(run, is_trainer=True),
            [seams.BACKWARD.on(leave_averaged_loss)],
            name="trainer",
            libraries=("transformers>=4.46.2,<4.49",),
        ),
        Affected(
            EVERY_RELEASE,
            "a subclass's own training_step",
            lambda run: _accumulates(run, is_trainer=True, own_step=True),
            [seams.BACKWARD.on(leave_averaged_loss)],
            name="own",
            libraries=("transformers>=4.46.2",),
        ),
        Affected(
            EVERY_RELEASE,
            "an accelerate loop",
            lambda run: _accumulates(run, is_trainer=False),
            [seams.BACKWARD.on(leave_averaged_loss)],
            name="loop",
            libraries=("accelerate",),
        ),
    ),
    occasion="the loss is already averaged over several micro-batches",
    outside=(Job.DIVIDE_LOSS,),
    symptoms=(Symptom.ACCUMULATION_COUNT,),
    strikes=(Affected(EVERY_RELEASE, "Trainer", lambda run: run.under_trainer),),
)
