"""DeepSpeed reports the norm before clipping. In some runs it reports None, a scaled norm or the previous step's."""

from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Harm
from ..utils.lazy import torch
from .patch import EVERY_RELEASE, Affected, Patch


def report_true_norm(step: Call, adapter: OptimizerAdapter) -> object:
    result = step.proceed()
    before, after = adapter.step.norms()
    norm = after if step.settings.grad_norm == "post_clip" else before
    stocks = adapter.stock_norm_tensor()
    # Unlike a copy from the host, a fill does not wait for the device.
    adapter.engine.reported_norm = norm if norm is None or stocks is None else torch.full_like(stocks, norm)
    return result


PATCH = Patch(
    name="post-clip-norm",
    summary="The reported gradient norm is not that of the gradient that was applied.",
    affects=(Affected(EVERY_RELEASE, "every run", lambda run: True, [points.MODEL_STEP.on(report_true_norm)]),),
    harm=Harm.REPORT,
)
