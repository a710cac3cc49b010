"""Without ZeRO the fp16 loss is never scaled, yet the step divides the gradients by the scale.

DeepSpeed sees a scale of 1 while we apply the real one, so a release that does scale the loss is left right.
"""

from __future__ import annotations

from ..compat.hooks import Call, points
from ..compat.hooks.calls import Backward
from ..compat.optimizers.half import HalfAdapter
from ..run_info import HALF_FAMILIES, Harm, Symptom
from ..utils import loss_graph
from ..utils.types import Tensor
from . import _stock_state
from .patch import Affected, Patch


class _Script:
    """A factor that equals the scale may be the script's own remedy, and the run is then right on stock."""

    is_scaling: bool | None = None

    def scales(self, loss: Tensor, scale: float) -> bool:
        """Only the first loss is read: a scale that falls to 2 must not be taken for a factor of the loss."""
        if self.is_scaling is None and scale > 1:
            self.is_scaling = any(loss_graph.factor_of(node) == scale for node, _ in loss_graph.terms(loss.grad_fn))
        return bool(self.is_scaling)


def scale_gradients(backward: Backward, adapter: HalfAdapter) -> object:
    loss, scale = backward.loss, adapter.loss_scale
    if not getattr(loss, "requires_grad", False) or backward.memory(_Script).scales(loss, scale):
        return backward.proceed()
    # Scaling the gradient leaves the value alone, which DeepSpeed logs and returns.
    alias = loss.view_as(loss)
    alias.register_hook(lambda gradient: gradient * scale)
    backward.loss = alias
    backward.acted(scale != 1)
    with adapter.loss_scale_hidden():
        return backward.proceed()


def scale_value(scale_loss: Call, adapter: HalfAdapter) -> object:
    with adapter.loss_scale_hidden():
        loss = scale_loss.proceed()
    return loss.float() * adapter.loss_scale


def fit_stocks_state(inner_step: Call, adapter: HalfAdapter) -> object:
    """A 1-bit optimizer's frozen variance needs another method."""
    scale = adapter.loss_scale_of_stock
    if scale and adapter.ranks_are_together and not (inner_step.memory(_Script).is_scaling or adapter.kind.compresses):
        _stock_state.rescale(inner_step, adapter, scale)
    return inner_step.proceed()


PATCH = Patch(
    name="fp16-loss-scale",
    summary="Gradients are too small by the loss scale, which is 65536 by default.",
    affects=(
        Affected(
            (">=0.18.3",),
            "fp16 without ZeRO",
            lambda run: run.family in HALF_FAMILIES and run.precision == "fp16",
            [
                points.BACKWARD.on(scale_gradients, only=HalfAdapter),
                points.SCALE_LOSS.on(scale_value, only=HalfAdapter),
                points.INNER_STEP.on(fit_stocks_state, only=HalfAdapter),
            ],
        ),
    ),
    fits_stocks_state=True,
    symptoms=(Symptom.LOSS_SCALE,),
    harm=Harm.RUIN,
)
