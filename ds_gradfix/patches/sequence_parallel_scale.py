"""ZeRO-3 and the engine without ZeRO average the gradient over the sequence-parallel ranks. ZeRO-1/2 sums it.

A script may already allow for that in its loss, which cannot be seen from here. So it is reported, and not repaired.
"""

from ..run_info import ZERO_FAMILIES, Family, Role, Symptom
from .patch import Affected, Patch

PATCH = Patch(
    name="sequence-parallel-scale",
    summary="Gradients are smaller than under ZeRO-1/2 by the sequence-parallel size.",
    affects=(
        Affected(
            (">=0.12.3,<=0.19.9",),
            "sequence parallelism with ZeRO-3",
            lambda run: run.sequence_parallel and run.family is Family.ZERO3,
            name="zero3",
        ),
        Affected(
            (">=0.12.3,<=0.14.2",),
            "sequence parallelism without ZeRO",
            lambda run: run.sequence_parallel and run.family not in ZERO_FAMILIES,
            name="without zero",
        ),
    ),
    workaround="Use ZeRO-2 or DeepSpeed 0.20.3. If your loss allows for it, set disable=sequence-parallel-scale.",
    provides=(Role.SUM_OVER_SEQUENCE,),
    symptoms=(Symptom.SCALE,),
)
