"""A bucket that holds an expert's gradient is divided by the number of ranks before the reduction, and again in it."""

from ..compat.hooks import points
from ..compat.hooks.calls import ReduceSlices
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Symptom
from .patch import Affected, Patch


def divide_once(reduce: ReduceSlices, adapter: Zero12Adapter) -> object:
    """Only the caller that has already divided passes this argument."""
    if reduce.divides:
        reduce.divides = False
        reduce.changes_update()
    return reduce.proceed()


PATCH = Patch(
    name="moe-bucket-scale",
    summary="Gradients that share a bucket with an expert's are too small by the number of ranks.",
    affects=(
        Affected(
            (">=0.12.4,<=0.13.0",),
            "a mixture of experts under ZeRO-1/2",
            lambda run: run.moe and run.family is Family.ZERO12,
            [points.REDUCE_SLICES.on(divide_once)],
        ),
    ),
    symptoms=(Symptom.SCALE, Symptom.OTHER),
)
