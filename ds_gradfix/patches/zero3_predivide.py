"""ZeRO-3 divides by gradient_predivide_factor, and does not multiply it back when it equals the number of ranks."""

from ..compat import parallel
from ..compat.hooks import points
from ..compat.hooks.calls import Build
from ..compat.optimizers.zero3 import Zero3Adapter
from ..run_info import Family, Symptom
from .patch import Affected, Patch


def drop_needless_factor(build: Build, adapter: Zero3Adapter) -> object:
    """ZeRO-3 divides by the number of ranks before it sums in any case, which is all that this factor asks for."""
    if build.predivide_factor == parallel.data_parallel_size(adapter.engine):
        build.predivide_factor = 1.0
        build.acted()
    return build.proceed()


PATCH = Patch(
    name="zero3-predivide",
    summary="Gradients are too small by the number of ranks.",
    affects=(
        Affected(
            (">=0.12.3,<0.20",),
            "ZeRO-3 with gradient_predivide_factor",
            lambda run: run.family is Family.ZERO3 and run.predivide,
            [points.OPTIMIZER_INIT.on(drop_needless_factor, only=Zero3Adapter)],
        ),
    ),
    precondition="the factor equals the number of data-parallel ranks",
    symptoms=(Symptom.SCALE,),
)
