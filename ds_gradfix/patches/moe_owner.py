"""An expert's gradient is reduced to one rank of its replicas, but that rank is then looked for among all ranks."""

from ..compat import parallel
from ..compat.hooks import points
from ..compat.hooks.calls import ReduceSlices
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Symptom
from .patch import Affected, Patch


def find_owner_among_replicas(reduce: ReduceSlices, adapter: Zero12Adapter) -> object:
    group = reduce.group
    if reduce.owner is None or group is None:
        return reduce.proceed()
    # A single copy has nothing to add up, and a group of all ranks numbers them as ZeRO expects.
    if not 1 < group.size() < parallel.data_parallel_size(adapter.engine):
        return reduce.proceed()
    reduce.changes_update(len(reduce.slices) > 1)  # A single slice is reduced in place, and needs no copy.
    with adapter.counting_ranks_in(group):
        return reduce.proceed()


PATCH = Patch(
    name="moe-owner",
    summary="Some ranks step their experts with their own gradient, in place of the reduced one.",
    affects=(
        Affected(
            (">=0.12.4,<=0.19.7",),
            "a mixture of experts under ZeRO-1/2, with use_multi_rank_bucket_allreduce off",
            lambda run: (
                run.moe
                and run.family is Family.ZERO12
                # DeepSpeed also reads strings such as "false". With the option on, the hook meets no owner.
                and run.setting("zero_optimization.use_multi_rank_bucket_allreduce", True) is not True
            ),
            [points.REDUCE_SLICES.on(find_owner_among_replicas)],
        ),
    ),
    precondition="there are more data-parallel ranks than expert-parallel ones",
    symptoms=(Symptom.REDUCTION, Symptom.OTHER),
)
