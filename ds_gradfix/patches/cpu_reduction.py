"""ZeRO-1/2 sorts gradients by type names that no CPU tensor has, and then reduces none of them."""

from ..compat.hooks import process
from ..compat.hooks.process_calls import OfTensors
from ..run_info import Family, Symptom
from .patch import Affected, Patch


def split_by_dtype(split: OfTensors, _: None) -> object:
    buckets = split.proceed()
    dense = [each for each in split.tensors if not each.is_sparse]
    if buckets or not dense:
        return buckets
    split.acted()
    dtypes = sorted({each.dtype for each in dense}, key=str)
    return [[each for each in dense if each.dtype == dtype] for dtype in dtypes]


PATCH = Patch(
    name="cpu-reduction",
    summary="The gradients are not averaged over the ranks.",
    affects=(
        Affected(
            (">=0.12.3,<=0.19.7",),
            "ZeRO-1/2 without contiguous_gradients",
            lambda run: run.family is Family.ZERO12 and not run.contiguous_gradients,
        ),
    ),
    precondition="the ranks run on CPUs",
    symptoms=(Symptom.REDUCTION,),
    process_hooks=(process.SPLIT_BY_DTYPE.on(split_by_dtype),),
)
