"""Without ZeRO, the norm leaves the experts out, averages the ranks' norms, or measures the experts' weights."""

from __future__ import annotations

from ..facts import Family, Run
from . import whole_norm
from .patch import EVERY_RELEASE, Patch

_AFFECTED = {Family.UNFUSED: EVERY_RELEASE[0], Family.PLAIN: "<0.20", Family.FUSED: "<0.20"}


def needed(run: Run) -> bool:
    return run.moe and run.family in _AFFECTED and run.on(_AFFECTED[run.family])


PATCH = Patch(
    name="moe-norm",
    summary="The norm of a mixture of experts is wrong, and so is its clipping.",
    releases=EVERY_RELEASE,
    trigger="a mixture of experts without ZeRO",
    needed=needed,
    hooks=whole_norm.HOOKS,
)
