"""What zero_grad() discards depends on the wrapper, on the release, and on the object that it is called on.

One rule replaces that. If engine.step() has counted all gradients as micro-batches of the coming update, they stay.
Otherwise all of them go, as in plain PyTorch.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ..compat.hooks import Call, points
from ..compat.hooks.calls import Load
from ..compat.hooks.loop_calls import TorchZeroGrad, ZeroGrad
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Family, Role, Symptom
from ..utils.shadow import shadowed
from ..utils.tensors import set_gradient
from ..utils.types import Tensor
from .patch import EVERY_RELEASE, Affected, Patch


@dataclass
class _State:
    counted: tuple[int, ...] | None = None  # This was the mark when engine.step() last counted a micro-batch.
    # These two go at the next backward. A script that steps right after zero_grad() thus trains on, as on stock.
    drops_sums: bool = False
    left_over: list[Tensor] = field(default_factory=list)  # The call has missed their `.grad`.
    in_cleared_parts: set[int] = field(default_factory=set)  # By id, submodules have asked to discard their sums.
    is_deepspeeds_call: bool = False
    is_declared: bool = False  # The script has told the engine that more backwards follow the latest one.


def _mark(adapter: OptimizerAdapter) -> tuple[int, ...]:
    """It changes with every backward and every update, also with one that bypasses the engine."""
    held = [(param, param.grad) for param in adapter.parameters() if param.grad is not None]
    # A wrapper's update moves the phase. Without one, it shows in that all weights change, where a clamp changes some.
    weights = min((param._version for param, _ in held), default=0) if not adapter.has_wrapper else 0
    return adapter.step.backwards, adapter.step.phase, weights, sum(gradient._version + 1 for _, gradient in held)


def keep_or_discard(zero_grad: ZeroGrad, adapter: OptimizerAdapter) -> object:
    state, loop = zero_grad.memory(_State), adapter.training_loop
    # accelerator.backward() does not always call engine.step(), so nothing shows which backwards are micro-batches.
    if state.is_deepspeeds_call or (loop and loop.has_had_backward) or not zero_grad.is_for_engine:
        return zero_grad.proceed()
    if state.counted is not None and state.counted == _mark(adapter):
        _keep(zero_grad, adapter)
        state.counted = _mark(adapter)
        return None
    stock_drops_it = _clears_sums(zero_grad, adapter) or adapter.forgets_micro_batches
    if state.is_declared and adapter.step.backwards and not stock_drops_it:
        return zero_grad.proceed()  # It may be a micro-batch, or a backward that is to go.
    held = [param for param in adapter.parameters() if param.grad is not None]
    state.counted = None
    state.drops_sums |= bool(adapter.step.backwards or (held and adapter.family is Family.ZERO3))
    if zero_grad.misses_model:
        state.left_over = held
        return None  # Offload crashes once its master weights have lost their `.grad`.
    return zero_grad.proceed()


def note_cleared_part(zero_grad: TorchZeroGrad, adapter: OptimizerAdapter) -> object:
    """Most sums can only go all at once. ClearedParts stops a run that asks for less."""
    state = zero_grad.memory(_State)
    if not state.is_deepspeeds_call and (part := zero_grad.missed_part):
        state.in_cleared_parts |= part
        state.drops_sums |= adapter.has_gradients_only_for(state.in_cleared_parts)
    return zero_grad.proceed()


def _discard_parts(keys: set[int], adapter: OptimizerAdapter) -> None:
    sums = [each for each in adapter.editable_gradients(reduced=True) if id(each.param) in keys]
    for each in sums:
        each.values.zero_()
    adapter.discard_gradients([each.param for each in sums])
    adapter.usage.reached = (adapter.usage.reached or set()) - keys


def _clears_sums(zero_grad: ZeroGrad, adapter: OptimizerAdapter) -> bool:
    return zero_grad.is_on_wrapper and adapter.family in (Family.ZERO3, Family.BF16)


def _keep(zero_grad: ZeroGrad, adapter: OptimizerAdapter) -> None:
    """A model may have further parameters with an optimizer of their own, and those are still cleared."""
    kept = [(param, param.grad) for param in adapter.optimized_parameters() if param.grad is not None]
    sums_are_in_grad = kept and adapter.family is not Family.BF16
    zero_grad.acted(_clears_sums(zero_grad, adapter) or (sums_are_in_grad and not zero_grad.misses_model))
    if not (zero_grad.is_on_wrapper or zero_grad.misses_model):
        for param, _ in kept:
            param.grad = None
        zero_grad.proceed()
        for param, gradient in kept:
            set_gradient(param, gradient)


def finish_discarding(backward: Call, adapter: OptimizerAdapter) -> object:
    state = backward.memory(_State)
    engine = adapter.engine
    state.is_declared = engine.accumulates_by_script and not engine.at_boundary
    if state.in_cleared_parts:
        parts, state.in_cleared_parts = state.in_cleared_parts, set()
        if adapter.can_discard_parts and not state.drops_sums:
            _discard_parts(parts, adapter)
    while state.left_over:
        state.left_over.pop().grad = None
    if state.drops_sums:
        state.drops_sums = False
        backward.acted(adapter.partitioned)
        with shadowed(state, is_deepspeeds_call=True):
            adapter.drop_sums()
    return backward.proceed()


def note_counted(step: Call, adapter: OptimizerAdapter) -> object:
    state, engine = step.memory(_State), adapter.engine
    taken, was_boundary = engine.steps_taken, engine.at_boundary
    result = as_deepspeeds_call(step, adapter)
    state.drops_sums, state.left_over, state.in_cleared_parts = False, [], set()
    state.counted = _mark(adapter) if not was_boundary and engine.steps_taken == taken else None
    return result


def forget_count(load: Load, adapter: OptimizerAdapter) -> object:
    """After a roll-back, zero_grad() is how a script gets rid of the step that was under way."""
    if Load.found_checkpoint(result := load.proceed()):
        load.memory(_State).counted = None
    return result


def as_deepspeeds_call(call: Call, adapter: OptimizerAdapter) -> object:
    """DeepSpeed calls zero_grad() itself in a step, and older releases also after each reduction."""
    with shadowed(call.memory(_State), is_deepspeeds_call=True):
        return call.proceed()


PATCH = Patch(
    name="zero-grad",
    summary="zero_grad() drops micro-batches that the engine has counted, or keeps a backward that it should discard.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "every run but a pipeline",
            lambda run: not run.pipeline,
            [
                points.ZERO_GRAD.on(keep_or_discard),
                points.TORCH_ZERO_GRAD.on(keep_or_discard),
                points.TORCH_ZERO_GRAD.on(note_cleared_part),
                points.BACKWARD.on(finish_discarding),
                points.OUTPUT_GRADIENT.on(finish_discarding),
                points.ENGINE_STEP.on(note_counted),
                points.LOAD_CHECKPOINT.on(forget_count),
                points.REDUCE_EPILOGUE.on(as_deepspeeds_call),
            ],
        ),
    ),
    precondition="the script calls zero_grad() between two backwards of one step",
    wraps=(Role.ACCUMULATE, Role.CLEAR_STALE),
    enlarges_gradients=True,
    symptoms=(Symptom.CLEARING,),
)
