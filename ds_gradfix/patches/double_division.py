"""Trainer has averaged the loss over the accumulation window, and DeepSpeed divides it again.

A constant in the graph is no evidence, since one of the script's own may have the same value. Only two things are: a
division by the very tensor in which Trainer has counted the labels, and a division that Trainer's own code has made.
"""

import math
from collections.abc import Mapping
from typing import Any

from ..compat.hooks import Call, points
from ..compat.hooks.calls import Backward, Forward
from ..compat.optimizers.adapter import OptimizerAdapter
from ..compat.training_loop import LABEL_COUNT, TrainingLoop
from ..run_info import Role, Run, Symptom
from ..utils import loss_graph
from ..utils.graph import metadata_of
from ..utils.introspection import is_user_code
from ..utils.lazy import torch
from ..utils.types import Module, Node, Tensor
from . import _stock_state
from .patch import EVERY_RELEASE, Affected, Patch

_OF_MODEL, _OF_ROUTER = "ds_gradfix_model_loss", "ds_gradfix_router_loss"


def keep_count_in_a_tensor(micro_batch: Call, adapter: OptimizerAdapter) -> object:
    """Some versions of Trainer count in an int, which has no identity in the graph."""
    if (loop := adapter.training_loop) is not None and loop.label_count is not None:
        count = loop.label_count
        tensor: Tensor = count if torch.is_tensor(count) else torch.tensor(count, dtype=torch.float32, device="cpu")
        loop.label_count_tensor, loop.label_count_version = tensor, tensor._version
    return micro_batch.proceed()


def mark_model_loss(forward: Forward, adapter: OptimizerAdapter) -> object:
    """Hands the model the count as a tensor, and marks the graph nodes of the loss that it returns."""
    loop = adapter.training_loop
    if loop and loop.label_count_tensor is not None and forward.keywords.get(LABEL_COUNT) is loop.label_count:
        forward.keywords = {**forward.keywords, LABEL_COUNT: loop.label_count_tensor}
    output = forward.proceed()
    if isinstance(output, Mapping) and _has_librarys_forward(adapter.engine.model):
        # These are transformers' names for the model's loss, and for the part of it that balances the experts.
        for key, mark in (("loss", _OF_MODEL), ("aux_loss", _OF_ROUTER)):
            for node, _ in loss_graph.terms(getattr(output.get(key), "grad_fn", None)):
                metadata_of(node)[mark] = True
    return output


def _has_librarys_forward(wrapped: Module) -> bool:
    """Only a library's model is known not to make up for DeepSpeed's division. PEFT and torch.compile may wrap it."""
    model: Any = getattr(wrapped, "_orig_mod", wrapped)
    model = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    if not hasattr(type(model), "loss_function"):
        return False
    parts = (model.forward, model.loss_function, *model._forward_hooks.values())
    return not any(is_user_code(each, "transformers", "liger_kernel", "accelerate") for each in parts)


def leave_averaged_loss(backward: Backward, adapter: OptimizerAdapter) -> object:
    loop, loss = adapter.training_loop, backward.loss
    if backward.divides and loop and loop.averages_loss and (last := getattr(loss, "grad_fn", None)) is not None:
        is_averaged = _is_divided_by_labels(loss, loop) or _is_divided_by_trainer(last, loop)
        if is_averaged and not _may_be_made_up_for(loss, loop):
            _stock_state.spare_division(backward)
    return backward.proceed()


def _is_divided_by_labels(loss: Tensor, loop: TrainingLoop) -> bool:
    """Only a router's loss may stay undivided. Any other term may be the main one, and a micro-batch's mean."""
    count = loop.label_count_tensor
    if count is None or count._version != loop.label_count_version:
        return False
    unweighted = (node for node, factor in loss_graph.terms(loss.grad_fn) if factor in (1, loop.ranks_in_label_count))
    divisions = [node for node in unweighted if _divides_by(node, count)]
    numerators = [each.next_functions[0][0] for each in divisions if loss_graph.kind_of(each) == "Div"]
    divided = [term for numerator in numerators for term in loss_graph.terms(numerator)]
    # A weight on a divided term may include the script's own correction.
    if not divisions or not all(factor == 1 and _can_hide_no_factor(node) for node, factor in divided):
        return False
    outside = (node for node, _ in loss_graph.terms(loss.grad_fn, ends=divisions) if node not in divisions)
    return all(_OF_ROUTER in metadata_of(node) for node in outside if loss_graph.factor_of(node) is None)


def _can_hide_no_factor(node: Node) -> bool:
    """The divided sum must end in a cross entropy: torch's, or whatever a library's model computes."""
    is_cross_entropy = loss_graph.kind_of(node).startswith("NllLoss") or _OF_MODEL in metadata_of(node)
    return is_cross_entropy or loss_graph.factor_of(node) is not None


def _divides_by(node: Node, count: Tensor) -> bool:
    is_division = loss_graph.kind_of(node) == "Div"
    operands = [loss_graph.constant_of(node)] if is_division else loss_graph.saved_by_compiler(node)
    if not (is_division or _OF_MODEL in metadata_of(node)):
        return False  # We cannot read what the script's compiled code does with the count.
    return any(each is not None and each.data_ptr() == count.data_ptr() for each in operands)


def _is_divided_by_trainer(last: Node, loop: TrainingLoop) -> bool:
    return loss_graph.kind_of(last) == "Div" and loop.is_made_by_trainer(last)


def _may_be_made_up_for(loss: Tensor, loop: TrainingLoop) -> bool:
    """A hook, or any factor above 1 but Trainer's own, may be the script's way to undo DeepSpeed's division."""
    if any(map(is_user_code, (loss._backward_hooks or {}).values())):
        return True
    nodes = (node for node, _ in loss_graph.terms(loss.grad_fn) if _OF_ROUTER not in metadata_of(node))
    factors = ((loss_graph.kind_of(node), loss_graph.factor_of(node)) for node in nodes)
    large = [each for kind, each in factors if each is not None and (each > 1 or (kind == "Mul" and math.isnan(each)))]
    return large not in ([], [loop.ranks_in_label_count])


def _accumulates(run: Run) -> bool:
    return run.under_trainer and run.accumulation_steps != 1


_HOOKS = [
    points.MICRO_BATCH.on(keep_count_in_a_tensor),
    points.FORWARD.on(mark_model_loss),
    points.BACKWARD.on(leave_averaged_loss),
    points.INNER_STEP.on(_stock_state.fit_to_one_division),
]

PATCH = Patch(
    name="double-division",
    summary="The gradient and its norm are too small by the number of accumulation steps.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "Trainer",
            _accumulates,
            _HOOKS,
            name="trainer",
            libraries=("transformers>=4.46.2,<4.49",),
        ),
        Affected(
            EVERY_RELEASE,
            "a subclass's own training_step",
            lambda run: _accumulates(run) and run.framework is not None and run.framework.own_step,
            _HOOKS,
            name="own",
            libraries=("transformers>=4.46.2",),
        ),
    ),
    precondition="Trainer has averaged the loss over the accumulation window",
    wraps=(Role.DIVIDE_LOSS,),
    fits_stocks_state=True,
    symptoms=(Symptom.ACCUMULATION_COUNT,),
    always_affects=(Affected(EVERY_RELEASE, "Trainer", lambda run: run.under_trainer),),
)
