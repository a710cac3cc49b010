"""With offload, accelerate replaces the optimizer, and the scheduler reaches the new one only through shared groups.

Loading a checkpoint replaces those groups. We keep the old ones, and give them the loaded values.
"""

from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Run, Symptom
from .patch import EVERY_RELEASE, Affected, Patch


def keep_groups(load: Call, adapter: OptimizerAdapter) -> object:
    shared = list(adapter.inner.param_groups)
    result = load.proceed()
    groups = adapter.inner.param_groups
    for index, (old, loaded) in enumerate(zip(shared, groups)):
        if old is not loaded:
            old.clear()
            old.update(loaded)
            groups[index] = old
            load.acted()
    return result


def _offloads(run: Run, is_trainer: bool) -> bool:
    return run.framework is not None and run.framework.is_trainer == is_trainer and run.offload


PATCH = Patch(
    name="resume-schedule",
    summary="After a resume the learning rate stays constant, while the log shows the schedule going on.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "Trainer with optimizer offload",
            lambda run: _offloads(run, is_trainer=True),
            [points.LOAD_CHECKPOINT.on(keep_groups)],
            name="trainer",
            libraries=("transformers<5.1",),
        ),
        Affected(
            EVERY_RELEASE,
            "an accelerate loop with optimizer offload",
            lambda run: _offloads(run, is_trainer=False),
            [points.LOAD_CHECKPOINT.on(keep_groups)],
            name="loop",
            libraries=("accelerate",),
        ),
    ),
    precondition="the run resumes",
    symptoms=(Symptom.LEARNING_RATE,),
)
