"""These stages average the gradient over the sequence-parallel ranks, where ZeRO-1/2 sums it.

A script may already allow for that in its loss, which cannot be seen from here. So it is reported, and not repaired.
"""

from __future__ import annotations

from ..facts import Family, Run
from .patch import Patch


def needed(run: Run) -> bool:
    if run.family is Family.ZERO3:
        return run.sequence_parallel
    return run.sequence_parallel and run.family is not Family.ZERO12 and run.on("<=0.14.2")


PATCH = Patch(
    name="sequence-parallel-scale",
    summary="Gradients are smaller than under ZeRO-1/2 by the sequence-parallel size.",
    releases=(">=0.12.3,<=0.19.9",),
    trigger="sequence parallelism with ZeRO-3, and up to 0.14.2 without ZeRO",
    needed=needed,
    way_round="Use ZeRO-2 or DeepSpeed 0.20.3. If your loss allows for it, set disable=sequence-parallel-scale.",
)
