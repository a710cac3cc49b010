"""Without ZeRO, the engine refuses any backward that its own backward() has not begun, even a pipeline stage's."""

from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Harm, Role
from .patch import Affected, Patch


def permit_backward_of_stage(built: Call, adapter: OptimizerAdapter) -> object:
    built.acted(adapter.engine.permit_bare_backward())
    return built.proceed()


PATCH = Patch(
    name="plain-pipeline",
    summary='The first backward raises "Direct calls to tensor.backward() are not supported".',
    affects=(
        Affected(
            (">=0.18.3,<=0.18.4",),
            "a pipeline without ZeRO",
            lambda run: run.pipeline and run.stage == 0,
            [points.BUILT.on(permit_backward_of_stage)],
            exact=True,
        ),
    ),
    precondition="the pipeline has several stages",
    requires=(Role.DIVIDE_LOSS,),  # Otherwise each stage would divide the gradient again.
    harm=Harm.CRASH,
)
