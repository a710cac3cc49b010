"""accelerate marks each backward as a step's last if the loop never tells it otherwise. That overrules the count."""

from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from .patch import EVERY_RELEASE, Affected, Patch


def keep_deepspeeds_count(backward: Call, adapter: OptimizerAdapter) -> object:
    if adapter.training_loop is None or adapter.training_loop.sets_sync_gradients:
        return backward.proceed()
    backward.acted(not adapter.engine.at_boundary)
    with adapter.engine.deaf_to_boundaries():
        return backward.proceed()


PATCH = Patch(
    name="accelerate-count",
    summary="DeepSpeed steps after every micro-batch, although its config accumulates.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "an accelerate loop with accumulation",
            lambda run: run.framework is not None and not run.under_trainer and run.accumulation_steps > 1,
            [points.LOOP_BACKWARD.on(keep_deepspeeds_count)],
            libraries=("accelerate>=1.8",),
        ),
    ),
    precondition="the loop neither uses accelerator.accumulate() nor sets sync_gradients",
    enlarges_gradients=True,
)
