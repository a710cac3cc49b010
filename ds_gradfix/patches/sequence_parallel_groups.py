"""ZeRO-3 partitions the weights over the data-parallel ranks, but the gradients over the sequence-parallel too."""

from ..compat import parallel
from ..compat.hooks import Call, points
from ..compat.optimizers.zero3 import Zero3Adapter
from ..run_info import Family, Symptom
from .patch import EVERY_RELEASE, Affected, Patch


def partition_over_both(build: Call, adapter: Zero3Adapter) -> object:
    engine = adapter.engine
    if not parallel.script_gives_data_parallel_group(engine):
        return build.proceed()  # DeepSpeed's own Ulysses partitions over all ranks.
    build.acted()
    with parallel.sequence_ranks_taken_as_replicas(engine):
        return build.proceed()


PATCH = Patch(
    name="sequence-parallel-groups",
    summary="Each sequence-parallel rank trains a model of its own, on an unreduced or misplaced gradient.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "sequence parallelism with ZeRO-3",
            lambda run: run.family is Family.ZERO3 and run.sequence_parallel,
            [points.OPTIMIZER_INIT.on(partition_over_both, only=Zero3Adapter)],
        ),
    ),
    precondition="the script passes a Megatron-style mpu, and builds the model outside zero.Init",
    symptoms=(Symptom.REDUCTION, Symptom.SCALE, Symptom.OTHER),
)
