"""Without contiguous_gradients, ZeRO-1 averages each expert with the different experts of the other ranks."""

from ..compat.hooks import points
from ..compat.hooks.calls import Build
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Symptom
from .patch import EVERY_RELEASE, Affected, Patch


def use_buckets(build: Build, adapter: Zero12Adapter) -> object:
    """Only the path through contiguous buckets knows the experts' process groups."""
    build.contiguous_gradients = True
    build.acted()
    return build.proceed()


PATCH = Patch(
    name="moe-reduction",
    summary="Each expert is trained on the mean gradient of different experts.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "a mixture of experts under ZeRO-1, with contiguous_gradients off",
            lambda run: (
                run.family is Family.ZERO12
                and run.moe
                and run.stage == 1
                and not (run.contiguous_gradients or run.offload)
            ),
            [points.OPTIMIZER_INIT.on(use_buckets, only=Zero12Adapter)],
        ),
    ),
    symptoms=(Symptom.REDUCTION, Symptom.STALE, Symptom.OTHER),
)
