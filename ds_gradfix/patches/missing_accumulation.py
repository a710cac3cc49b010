"""accelerate takes a config without gradient_accumulation_steps to mean 1, whatever the script has asked for."""

from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Run, Symptom
from .patch import EVERY_RELEASE, Affected, Patch


def hand_over_count(prepared: Call, adapter: OptimizerAdapter) -> object:
    loop = adapter.training_loop
    assert loop is not None
    adapter.engine.set_accumulation_steps(loop.facts.accumulation_steps)
    loop.restore_accumulation_steps()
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
            [points.PREPARED.on(hand_over_count)],
            name="trainer",
            libraries=("accelerate<1.8",),
        ),
        Affected(
            EVERY_RELEASE,
            "an accelerate loop and a config without gradient_accumulation_steps",
            lambda run: _lacks_count(run, is_trainer=False),
            [points.PREPARED.on(hand_over_count)],
            name="loop",
            libraries=("accelerate",),
        ),
    ),
    precondition="the script asks for accumulation",
    symptoms=(Symptom.STEPS,),
    always_affects=(Affected(EVERY_RELEASE, "a lost count", lambda run: True),),
)
