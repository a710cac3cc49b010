"""DeepSpeed reports the norm before clipping; or None, a scaled norm, or the previous step's."""

from __future__ import annotations

from ..compat import seams
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call
from ..compat.reported_norm import ReportedNorm
from ..facts import Harm
from .patch import EVERY_RELEASE, Affected, Patch


def report_true_norm(step: Call, adapter: OptimizerAdapter) -> object:
    result = step.proceed()
    before, after = adapter.step.norms()
    norm = after if step.settings.grad_norm == "post_clip" else before
    adapter.engine.publish_norm(None if norm is None else ReportedNorm(norm))
    return result


PATCH = Patch(
    name="post-clip-norm",
    summary="The reported gradient norm is not that of the gradient that was applied.",
    affects=(Affected(EVERY_RELEASE, "every run", lambda run: True, [seams.MODEL_STEP.on(report_true_norm)]),),
    harm=Harm.REPORT,
)
