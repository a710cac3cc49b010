"""BF16_Optimizer leaves a layer that this rank did not use out of its norm, although other ranks gave it a gradient."""

from ..compat.hooks import Call, points
from ..compat.optimizers.bf16 import Bf16Adapter
from ..run_info import Family, Role, Symptom
from .patch import Affected, Patch


def count_every_gradient(step: Call, adapter: Bf16Adapter) -> object:
    adapter.count_every_gradient()
    return step.proceed()


PATCH = Patch(
    name="bf16-norm-ranks",
    summary="The ranks compute different gradient norms, and a layer escapes clipping.",
    precaution=True,
    affects=(
        Affected(
            (">=0.12.3,<=0.17.5", ">=0.18.5"),
            "BF16_Optimizer",
            lambda run: run.family is Family.BF16,
            [points.OPTIMIZER_STEP.on(count_every_gradient, only=Bf16Adapter)],
        ),
    ),
    precondition="a layer is used on some ranks only",
    provides=(Role.EQUAL_NORMS,),
    symptoms=(Symptom.NORM, Symptom.UNCLIPPED, Symptom.SCALE, Symptom.OTHER),
)
