"""Defects in DeepSpeed's own layers, and in how it splits a sequence."""

from ...run_info import ZERO_FAMILIES, Family, Feature, Role, Symptom
from ..patch import Affected
from .rows import stop

ROWS = (
    # There is no repair, because a script may already allow for this in its loss.
    stop(
        "sequence-parallel-scale",
        "Gradients are smaller than under ZeRO-1/2 by the sequence-parallel size.",
        "Use ZeRO-2 or DeepSpeed 0.20.2 or later, unless your loss already allows for it.",
        releases=">=0.12.3,<=0.19.9",
        runs="sequence parallelism with ZeRO-3",
        when=lambda run: run.sequence_parallel and run.family is Family.ZERO3,
        feature=Feature.AVERAGED_SEQUENCE,
        also=(
            Affected(
                (">=0.12.3,<=0.14.2",),
                "sequence parallelism without ZeRO",
                lambda run: run.sequence_parallel and run.family not in ZERO_FAMILIES,
                name="without zero",
                feature=Feature.AVERAGED_SEQUENCE,
            ),
        ),
        provides=(Role.SUM_OVER_SEQUENCE,),
        symptoms=(Symptom.SCALE,),
    ),
)
