"""ZeRO-3 divides by gradient_predivide_factor, and does not multiply it back when it equals the number of ranks."""

from __future__ import annotations

from ..compat import parallel
from ..compat.call import Call
from ..compat.seams import Seam
from ..compat.zero3 import Zero3Adapter
from ..facts import Family
from .patch import Patch


def drop_needless_factor(build: Call, optimizer: Zero3Adapter) -> object:
    """ZeRO-3 divides by the number of ranks before it sums in any case, which is all that this factor asks for."""
    if build.argument("gradient_predivide_factor") == parallel.data_parallel_size(optimizer.engine):
        build.replace("gradient_predivide_factor", 1.0)
        build.acted()
    return build.proceed()


PATCH = Patch(
    name="zero3-predivide",
    summary="Gradients are too small by the number of ranks.",
    releases=(">=0.12.3,<0.20",),
    trigger="ZeRO-3 with gradient_predivide_factor",
    needed=lambda run: run.family is Family.ZERO3 and run.predivide,
    hooks={Seam.OPTIMIZER_INIT: drop_needless_factor},
    occasion="the factor equals the number of data-parallel ranks",
)
