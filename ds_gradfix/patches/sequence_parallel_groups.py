"""ZeRO-3 partitions the weights over the data-parallel ranks, and the gradients over the sequence-parallel too."""

from __future__ import annotations

from ..compat import parallel
from ..compat.call import Call
from ..compat.seams import Seam
from ..compat.shadow import shadowed
from ..compat.zero3 import Zero3Adapter
from ..facts import Family
from .patch import EVERY_RELEASE, Patch


def partition_over_both(build: Call, optimizer: Zero3Adapter) -> object:
    engine = optimizer.engine
    if not hasattr(engine.mpu, "get_data_parallel_group"):
        return build.proceed()  # DeepSpeed's own Ulysses, which partitions over all ranks
    build.acted()
    with shadowed(engine.mpu, get_data_parallel_group=lambda *args, **kwargs: parallel.data_parallel_group(engine)):
        return build.proceed()


PATCH = Patch(
    name="sequence-parallel-groups",
    summary="Each sequence-parallel rank trains a model of its own, on an unreduced or misplaced gradient.",
    releases=EVERY_RELEASE,
    trigger="sequence parallelism with ZeRO-3",
    needed=lambda run: run.family is Family.ZERO3 and run.sequence_parallel,
    hooks={Seam.OPTIMIZER_INIT: partition_over_both},
    occasion="the script passes a Megatron-style mpu, and builds the model outside zero.Init",
)
