"""DeepSpeed reports the norm before clipping; or None, a scaled norm, or the previous step's."""

from __future__ import annotations

from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call
from ..compat.reported_norm import ReportedNorm
from ..compat.seams import Seam
from .patch import EVERY_RELEASE, Patch


def report_true_norm(step: Call, optimizer: OptimizerAdapter) -> object:
    result = step.proceed()
    before, after = optimizer.norms()
    norm = after if step.settings.grad_norm == "post_clip" else before
    optimizer.publish_norm(None if norm is None else ReportedNorm(norm))
    step.acted()
    return result


PATCH = Patch(
    name="post-clip-norm",
    summary="The reported gradient norm is not that of the gradient that was applied.",
    releases=EVERY_RELEASE,
    trigger="every run",
    needed=lambda run: True,
    hooks={Seam.MODEL_STEP: report_true_norm},
)
