"""accelerate takes a config without gradient_accumulation_steps to mean 1, whatever the script has asked for."""

from __future__ import annotations

from ..compat import seams
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call
from ..facts import Run, Symptom
from .patch import EVERY_RELEASE, Affected, Patch


def hand_over_count(prepared: Call, adapter: OptimizerAdapter) -> object:
    assert adapter.driver is not None
    adapter.engine.set_accumulation_steps(adapter.driver.facts.accumulation_steps)
    adapter.driver.restore_accumulation_steps()
    if not adapter.driver.is_trainer:  # accumulate() now has micro-batches, for which old versions enter no_sync
        adapter.engine.permit_no_sync()
    prepared.acted()
    return prepared.proceed()


def _lacks_count(run: Run, is_trainer: bool) -> bool:
    return run.framework is not None and run.framework.is_trainer == is_trainer and run.framework.count_is_lost


PATCH = Patch(
    name="missing-accumulation",
    summary="DeepSpeed steps after every micro-batch, although the script accumulates.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "Trainer and a config without gradient_accumulation_steps",
            lambda run: _lacks_count(run, is_trainer=True),
            [seams.PREPARED.on(hand_over_count)],
            name="trainer",
            libraries=("accelerate<1.8",),
        ),
        Affected(
            EVERY_RELEASE,
            "an accelerate loop and a config without gradient_accumulation_steps",
            lambda run: _lacks_count(run, is_trainer=False),
            [seams.PREPARED.on(hand_over_count)],
            name="loop",
            libraries=("accelerate",),
        ),
    ),
    occasion="the script asks for accumulation",
    symptoms=(Symptom.STEPS,),
    strikes=(Affected(EVERY_RELEASE, "a lost count", lambda run: True),),
)
