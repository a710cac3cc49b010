"""Without ZeRO, the norm leaves the experts out, averages the ranks' norms, or measures the experts' weights."""

from ..run_info import Family, Role, Symptom
from . import _whole_norm
from .patch import EVERY_RELEASE, Affected, Patch

PATCH = Patch(
    name="moe-norm",
    summary="The gradient norm of a mixture of experts is wrong, and so is its clipping.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "a mixture of experts under FP16_UnfusedOptimizer",
            lambda run: run.moe and run.family is Family.UNFUSED,
            _whole_norm.HOOKS,
            name="unfused",
        ),
        Affected(
            (">=0.12.3,<0.20",),
            "a mixture of experts in fp32 without ZeRO, or under FP16_Optimizer",
            lambda run: run.moe and run.family in (Family.PLAIN, Family.FUSED),
            _whole_norm.HOOKS,
            name="plain or fused",
        ),
    ),
    provides=(Role.WHOLE_NORM,),
    symptoms=(Symptom.NORM, Symptom.SCALE),
)
