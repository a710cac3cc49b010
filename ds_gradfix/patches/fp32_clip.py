"""DeepSpeed 0.13.2 takes the larger of 1 and the clip factor, where it should take the smaller."""

from ..run_info import Family, Symptom
from . import _whole_norm
from .patch import Affected, Patch

PATCH = Patch(
    name="fp32-clip",
    summary="Clipping is inverted: large gradients pass, and small ones are scaled up.",
    affects=(
        Affected(
            ("==0.13.2",),
            "fp32 without ZeRO, with clipping",
            lambda run: run.family is Family.PLAIN and run.clipping,
            _whole_norm.HOOKS,
        ),
    ),
    symptoms=(Symptom.UNCLIPPED, Symptom.SCALE, Symptom.NORM),
)
