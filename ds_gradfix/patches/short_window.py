"""The framework steps after an epoch's last micro-batch, while DeepSpeed goes on counting to a full window."""

from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Symptom
from .patch import EVERY_RELEASE, Affected, Patch


def follow_frameworks_window(micro_batch: Call, adapter: OptimizerAdapter) -> object:
    ends = adapter.training_loop.window_ends(adapter.engine) if adapter.training_loop else None
    if ends is not None and adapter.engine.align_count(ends):
        micro_batch.acted()
    return micro_batch.proceed()


PATCH = Patch(
    name="short-window",
    summary="An epoch's short last accumulation window is not stepped, and leaks into the next epoch.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "Trainer or an accelerate loop",
            lambda run: run.framework is not None and run.accumulation_steps > 1,
            [points.MICRO_BATCH.on(follow_frameworks_window)],
            libraries=("accelerate<1.8",),
        ),
    ),
    precondition="an epoch does not divide into whole accumulation windows",
    symptoms=(Symptom.STEPS,),
)
