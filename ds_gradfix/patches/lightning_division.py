"""Lightning's automatic optimization divides the loss by the accumulation steps, and DeepSpeed divides it again."""

from typing import Any

from ..compat import lightning_loss
from ..compat.engine import Engine
from ..compat.hooks import points
from ..compat.hooks.calls import Backward
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Role, Symptom
from ..utils import loss_graph
from . import _stock_state
from .patch import EVERY_RELEASE, Affected, Patch


def _is_made_up_for(division: Any, engine: Engine) -> bool:
    """A script whose last act is to multiply by the accumulation steps may be right on stock."""
    last = division.next_functions[0][0]
    # ZeRO-3 puts nodes of its own behind the loss.
    while last is not None and len(last.next_functions) == 1 and loss_graph.kind_of(last) not in ("Mul", "Div"):
        if loss_graph.factor_of(last) != 1:
            break
        last = last.next_functions[0][0]
    return last is not None and loss_graph.factor_of(last) == engine.accumulation_steps


def leave_divided_loss(backward: Backward, adapter: OptimizerAdapter) -> object:
    engine, node = adapter.engine, getattr(backward.loss, "grad_fn", None)
    is_divided = lightning_loss.is_divided_by(node, engine.accumulation_steps)
    if is_divided and backward.divides and engine.division_override is None and not _is_made_up_for(node, engine):
        _stock_state.spare_division(backward)
    return backward.proceed()


PATCH = Patch(
    name="lightning-division",
    summary="Under Lightning, the gradient and its norm are too small by the number of accumulation steps.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "gradient accumulation without accelerate",
            lambda run: run.accumulation_steps > 1 and run.framework is None and not run.pipeline,
            [points.BACKWARD.on(leave_divided_loss), points.INNER_STEP.on(_stock_state.fit_to_one_division)],
        ),
    ),
    precondition="Lightning's automatic optimization drives the engine",
    wraps=(Role.DIVIDE_LOSS,),
    fits_stocks_state=True,
    on_cpu=False,  # Lightning's strategy refuses CPU ranks, so a test with a subclass of it gives the proof.
    symptoms=(Symptom.ACCUMULATION_COUNT,),
)
