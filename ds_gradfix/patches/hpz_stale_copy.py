"""hpZ gathers from a second copy of each weight, which a load does not renew."""

from ..compat.hooks import Call, points
from ..compat.optimizers.zero3 import Zero3Adapter
from ..run_info import Family, Harm, Role, Symptom
from .patch import Affected, Patch


def drop_copies(build_or_load: Call, adapter: Zero3Adapter) -> object:
    result = build_or_load.proceed()
    adapter.drop_secondary_copies()
    return result


PATCH = Patch(
    name="hpz-stale-copy",
    summary="The first step after a load still uses the weights from before the load.",
    precaution=True,
    affects=(
        Affected(
            (">=0.13.2,<=0.18.2",),
            "ZeRO-3 with zero_hpz_partition_size",
            lambda run: run.family is Family.ZERO3 and run.hpz,
            [point.on(drop_copies, only=Zero3Adapter) for point in (points.BUILT, points.LOAD_CHECKPOINT)],
        ),
    ),
    precondition="weights are loaded after zero.Init, or from a checkpoint",
    wraps=(Role.LOAD_WEIGHTS,),
    symptoms=(Symptom.GATHER,),
    harm=Harm.SLIGHT,
)
