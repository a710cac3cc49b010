"""ZeRO-1/2 reduces gradients as they come, and each only once. So ranks that take different paths through the model
fill their buckets differently, and a second gradient for a parameter is refused.

We hand the gradients over in one order on all ranks, with zeros for those that a rank does not have.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ..compat.hooks import Call, points
from ..compat.hooks.calls import Backward, OfParameter, ReduceBucket
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Role, Symptom
from ..utils import graph
from ..utils.types import Node, Tensor
from ._ordered_reduction import OrderedReduction
from ._reduction_plans import Planner
from ._stray_gradients import Strays
from .patch import EVERY_RELEASE, Affected, Patch


@dataclass
class _State:
    planner: Planner | None = None
    reduction: OrderedReduction | None = None
    root: Node | None = None  # It is known only during engine.backward().
    has_had_backward: bool = False  # The engine has seen a backward begin since the last epilogue.
    strays: Strays = field(default_factory=Strays)

    def begin_backward(self, adapter: Zero12Adapter) -> None:
        if not self.has_had_backward:
            self.has_had_backward = True
            self.strays.before_scaled_backward(adapter)

    def new_reduction(self, adapter: Zero12Adapter, first: Tensor | None) -> OrderedReduction:
        if self.planner is None or not self.planner.fits(adapter):
            self.planner = Planner(adapter)
        self.reduction = OrderedReduction(adapter, self.planner, self.root, first)
        return self.reduction


def note_graph(backward: Backward, adapter: Zero12Adapter) -> object:
    state = backward.memory(_State)
    state.begin_backward(adapter)
    state.root = getattr(backward.loss, "grad_fn", None)
    try:
        return backward.proceed()
    except BaseException:
        if state.reduction is not None:
            state.reduction.abandon()
        state.reduction = None
        raise
    finally:
        state.root = None
        if state.reduction is not None:  # The script has turned the reduction off, so another backward will follow.
            state.reduction.root = None


def note_bare_backward(gradient: Call, adapter: Zero12Adapter) -> object:
    gradient.memory(_State).begin_backward(adapter)
    return gradient.proceed()


def wait_for_turn(add: OfParameter, adapter: Zero12Adapter) -> object:
    state, param = add.memory(_State), add.param
    reduction = state.reduction
    # ZeRO's hooks outlive their engine, if the script does not destroy it.
    if (reduction is not None and reduction.is_sending) or not (param.numel() and adapter.engine.exists):
        return add.proceed()
    if not adapter.is_complete(param):
        return None
    if adapter.gradient_of(param) is None:
        if reduction is not None:
            reduction.note_missing(param)
        return None
    state.strays.refuse_to_mix(param, adapter)
    is_stray = not state.has_had_backward and graph.current_backward() >= 0
    if is_stray and state.strays.are_reduced:
        state.strays.seal(param)
    elif is_stray and reduction is None:
        if too_many := state.strays.hold(param, adapter):
            state.new_reduction(adapter, too_many[0]).take_over(too_many)
        return None
    return add.proceed() if (reduction or state.new_reduction(adapter, param)).passes_straight(param) else None


def collect_results(reduce: ReduceBucket, adapter: Zero12Adapter) -> object:
    reduction = reduce.memory(_State).reduction
    if reduction is None or not reduction.is_open:
        return reduce.proceed()
    reduced = reduction.reduced
    # ZeRO's buffer has room for one gradient of each parameter. The second is added to that.
    with reduced.collecting(adapter, adapter.params_in_bucket(reduce.dtype)), adapter.not_buffering(reduced):
        result = reduce.proceed()
    if reduction.is_finished:  # This is the last bucket, and ZeRO is about to read the results.
        reduced.put_back(adapter)
    return result


def reduce_the_rest(epilogue: Call, adapter: Zero12Adapter) -> object:
    state = epilogue.memory(_State)
    try:
        if state.reduction is not None or state.has_had_backward or state.strays.held:
            reduction = state.reduction or state.new_reduction(adapter, None)
            reduction.finish()
            epilogue.acted(reduction.stock_would_fail)
        return epilogue.proceed()
    finally:
        state.reduction, state.has_had_backward, state.strays = None, False, Strays()


def refuse_unreduced(step: Call, adapter: Zero12Adapter) -> object:
    """Stock fails on these too, with an error of its own."""
    if step.memory(_State).strays.held:
        step.memory(_State).strays.refuse_unreduced(adapter)
    return step.proceed()


def discard_strays(clear: Call, adapter: Zero12Adapter) -> object:
    """The script's own optimizer holds only the master weights by now, and ZeRO-1 may keep a gradient aside."""
    clear.memory(_State).strays.discard(adapter)
    return clear.proceed()


PATCH = Patch(
    name="routed-experts",
    summary="Ranks that take different paths through the model hang, or average the wrong gradients.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "ZeRO-1/2",
            lambda run: run.family is Family.ZERO12,
            [
                points.BACKWARD.on(note_graph, only=Zero12Adapter),
                points.OUTPUT_GRADIENT.on(note_bare_backward, only=Zero12Adapter),
                points.ADD_TO_BUCKET.on(wait_for_turn),
                points.REDUCE_BUCKET.on(collect_results),
                points.REDUCE_EPILOGUE.on(reduce_the_rest),
                points.MODEL_STEP.on(refuse_unreduced, only=Zero12Adapter),
                *(
                    point.on(discard_strays, only=Zero12Adapter)
                    for point in (points.ZERO_GRAD, points.TORCH_ZERO_GRAD, points.LOOP_ZERO_GRAD)
                ),
            ],
        ),
    ),
    precondition="a rank or a micro-batch leaves out a layer, or a reentrant checkpoint reaches one twice",
    wraps=(Role.ACCUMULATE, Role.RESCALE_REDUCTION, Role.ORDER_STREAMS),
    symptoms=(Symptom.ORDER, Symptom.OTHER, Symptom.REDUCTION, Symptom.MISSING),
)
