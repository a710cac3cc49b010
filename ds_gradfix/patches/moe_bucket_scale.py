"""A bucket that holds an expert's gradient is divided by the number of ranks before the reduction, and again in it."""

from __future__ import annotations

from ..compat.call import Call
from ..compat.seams import Seam
from ..compat.zero12 import Zero12Adapter
from ..facts import Family
from .patch import Patch


def divide_once(reduce: Call, optimizer: Zero12Adapter) -> object:
    """Only the caller that has already divided passes this argument."""
    if reduce.argument("divide"):
        reduce.replace("divide", False)
        reduce.acted()
    return reduce.proceed()


PATCH = Patch(
    name="moe-bucket-scale",
    summary="Gradients that share a bucket with an expert's are too small by the number of ranks.",
    releases=(">=0.12.4,<=0.13.0",),
    trigger="a mixture of experts under ZeRO-1/2",
    needed=lambda run: run.moe and run.family is Family.ZERO12,
    hooks={Seam.REDUCE_SLICES: divide_once},
)
