"""Works out the factor that DeepSpeed should apply to a loss for gradient accumulation.

The call into DeepSpeed says that, unless Lightning has divided. Under Trainer, the audit goes by the weight that each
label has in the loss. It does not ask where a divisor came from, as the patch does, so it can catch a wrong patch.
"""

from __future__ import annotations

import math

from ...compat import lightning_loss
from ...compat.hooks.calls import Backward
from ...compat.optimizers.adapter import OptimizerAdapter
from ...compat.training_loop import TrainingLoop
from ...utils import loss_graph
from ...utils.types import Node

_SUMMED = 2  # This is torch's number for reduction="sum".
_UNDIVIDED = (1.0,)


def expected_factors(backward: Backward, loss_node: Node, adapter: OptimizerAdapter) -> tuple[float, ...]:
    """Return the one right factor, or all candidates if that cannot be told."""
    factors, scale = _for_accumulation(backward, loss_node, adapter), adapter.loss_scale
    if scale > 1 and not adapter.partitioned and any(total == scale for _, total in loss_graph.terms(loss_node)):
        return (*factors, *(each / scale for each in factors))  # The script may have applied the loss scale itself.
    return factors


def _for_accumulation(backward: Backward, loss_node: Node, adapter: OptimizerAdapter) -> tuple[float, ...]:
    engine, training_loop = adapter.engine, adapter.training_loop
    divided = (1 / engine.accumulation_steps,)
    if engine.division_override is not None:
        return divided if engine.division_override else _UNDIVIDED
    if not backward.divides or engine.accumulation_steps == 1:
        return _UNDIVIDED
    if backward.is_wrapped:  # The script's wrapper may tell DeepSpeed otherwise.
        return (*divided, *_UNDIVIDED)
    if lightning_loss.is_divided_by(loss_node, engine.accumulation_steps):
        factors = (loss_graph.factor_of(node) for node, _ in loss_graph.terms(loss_node))
        may_be_made_up_for = engine.accumulation_steps in factors
        return (*divided, *_UNDIVIDED) if may_be_made_up_for else _UNDIVIDED
    if training_loop is None or not training_loop.averages_loss:
        return divided
    is_share = _is_share_of_window(loss_node, training_loop)
    if is_share is None:
        return (*divided, *_UNDIVIDED)
    return _UNDIVIDED if is_share else divided


def _is_share_of_window(loss_node: Node, training_loop: TrainingLoop) -> bool | None:
    """Whether the loss is already averaged over the window. Where the script's code has touched it, a yes is None."""
    is_stock = (
        not training_loop.overrides("compute_loss")
        and getattr(training_loop.trainer, "compute_loss_func", None) is None
    )
    if training_loop.is_made_by_trainer(loss_node):
        return is_stock or None
    count = float(0 if training_loop.label_count is None else training_loop.label_count)
    if not count:
        return None if training_loop.label_count is not None else False
    terms = list(loss_graph.terms(loss_node, may_sync=True))
    weights = (factor * count / training_loop.ranks_in_label_count for node, factor in terms if _sums_over_labels(node))
    if is_stock and training_loop.is_computed_loss(loss_node) and any(map(_is_one, weights)):
        return True
    return None if any(_may_divide_by(node, count) for node, _ in terms) else False


def _sums_over_labels(node: Node) -> bool:
    return loss_graph.kind_of(node) == "NllLoss" and getattr(node, "_saved_reduction", None) == _SUMMED


def _may_divide_by(node: Node, count: float) -> bool:
    if loss_graph.kind_of(node) != "Div":
        return loss_graph.kind_of(node) == "CompiledFunction"
    return (divisor := loss_graph.constant_of(node)) is not None and _is_one(float(divisor) / count)


def _is_one(ratio: float) -> bool:
    return math.isclose(ratio, 1, rel_tol=1e-5)
