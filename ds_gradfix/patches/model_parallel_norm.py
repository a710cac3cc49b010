"""Without ZeRO, the norm misses all pipeline stages but the first, or counts replicated parameters several times."""

from __future__ import annotations

from ..facts import Family, Run
from . import whole_norm
from .patch import EVERY_RELEASE, Patch


def needed(run: Run) -> bool:
    if run.family is Family.PLAIN:
        return run.pipeline
    miscounts = run.family is Family.UNFUSED or (run.family is Family.FUSED and run.on("<=0.14.1"))
    return miscounts and (run.pipeline or run.tensor_parallel)


PATCH = Patch(
    name="model-parallel-norm",
    summary="The norm misses later pipeline stages or counts copies of a parameter twice, and so does clipping.",
    releases=EVERY_RELEASE,
    trigger="a pipeline or tensor parallelism, without ZeRO",
    needed=needed,
    hooks=whole_norm.HOOKS,
)
