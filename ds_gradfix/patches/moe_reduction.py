"""Without contiguous_gradients, ZeRO-1 averages each expert with the different experts of the other ranks."""

from __future__ import annotations

from ..compat.call import Call
from ..compat.seams import Seam
from ..compat.zero12 import Zero12Adapter
from ..facts import Family
from .patch import EVERY_RELEASE, Patch


def use_buckets(build: Call, optimizer: Zero12Adapter) -> object:
    """Only the path through contiguous buckets knows the experts' process groups."""
    build.replace("contiguous_gradients", True)
    build.acted()
    return build.proceed()


PATCH = Patch(
    name="moe-reduction",
    summary="Each expert is trained on the mean gradient of different experts.",
    releases=EVERY_RELEASE,
    trigger="a mixture of experts under ZeRO-1, with contiguous_gradients off",
    needed=lambda run: (
        run.family is Family.ZERO12 and run.moe and run.stage == 1 and not (run.contiguous_gradients or run.offload)
    ),
    hooks={Seam.OPTIMIZER_INIT: use_buckets},
)
