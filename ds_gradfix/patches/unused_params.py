"""DeepSpeed gives zeros to a trainable parameter that no rank has used, so momentum and decay move it.

Each rank notes what it has no gradient for. Only if all ranks lack something do they compare notes.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from ..compat import gathering, parallel
from ..compat.hooks import Call, Hooks, points
from ..compat.optimizers.adapter import OptimizerAdapter, full_size
from ..compat.optimizers.bf16 import Bf16Adapter
from ..compat.optimizers.usage import HAD_INPUT, hooks_noting_reached
from ..compat.optimizers.zero import ZeroAdapter
from ..compat.optimizers.zero3 import Zero3Adapter
from ..run_info import HALF_FAMILIES, ZERO_FAMILIES, Family, Role, Run, Symptom
from ..utils.elementwise import moves_without_gradient
from ..utils.lazy import accelerator
from ..utils.poll import Poll
from ..utils.tensors import any_nonzero, read_numbers
from ..utils.types import Module, Tensor
from .patch import EVERY_RELEASE, Affected, Patch


@dataclass
class _Notes:
    """Parameters go by their ids, since a tensor's own hash is a Python call."""

    poll: Poll | None = None
    is_open: bool = False  # The adapter's list of unused parameters is still this rank's own.
    zeros: dict[int, int] = field(default_factory=dict)  # Without ZeRO, it has the version of each filled-in gradient.
    experts: list[Module] = field(default_factory=list)


def _open_poll(notes: _Notes, adapter: OptimizerAdapter, missing: list[Tensor]) -> None:
    notes.poll = notes.poll or Poll("unused", parallel.ranks_in(parallel.data_parallel_group(adapter.engine)))
    notes.poll.vote(bool(missing))
    adapter.usage.unused, notes.is_open = missing, bool(missing)


def _close_poll(notes: _Notes, adapter: OptimizerAdapter) -> None:
    if not (notes.is_open and notes.poll):
        return
    missing, adapter.usage.unused, notes.is_open = set(map(id, adapter.usage.unused)), [], False
    accelerator().synchronize()  # Once the collective since the vote has ended, every rank has voted.
    if notes.poll.is_unanimous():
        held = {id(param): param for param in adapter.parameters()}
        # The optimizer's own order may differ between the ranks.
        keys = [key for key in dict.fromkeys([*map(id, adapter.engine.model.parameters()), *held]) if key in held]
        used = parallel.max_over_replicas(adapter.engine, [key not in missing for key in keys])
        adapter.usage.unused = [held[key] for key, is_used in zip(keys, used) if not is_used]


def _not_frozen(adapter: OptimizerAdapter, params: list[Tensor]) -> list[Tensor]:
    frozen = set(map(id, adapter.usage.still_frozen(adapter.parameters)))
    return [param for param in params if id(param) not in frozen and full_size(param)]


def _with_only_zeros(adapter: OptimizerAdapter, params: list[Tensor]) -> list[Tensor]:
    """A gradient may also come from the script, a kernel or another pipeline stage."""
    wanted = set(map(id, params))
    parts = [each for each in adapter.editable_gradients(reduced=True) if id(each.param) in wanted] if params else []
    flags = read_numbers([any_nonzero(each.values) for each in parts])
    written = {id(each.param) for each, flag in zip(parts, flags) if flag}
    return [param for param in params if id(param) not in written]


def compare_after_reduction(reduce: Call, adapter: OptimizerAdapter) -> object:
    notes, missing = reduce.memory(_Notes), adapter.without_local_gradient()
    # If a step has several reductions, an earlier one has left zeros.
    missing += [
        it for it in adapter.usage.unused if it.grad is not None and it.grad._version == notes.zeros.get(id(it))
    ]
    _open_poll(notes, adapter, _not_frozen(adapter, missing))
    result = reduce.proceed()
    _close_poll(notes, adapter)
    notes.zeros = {id(param): param.grad._version for param in adapter.usage.unused if param.grad is not None}
    return result


def watch_experts(built: Call, adapter: Zero3Adapter) -> object:
    """A leaf module reduces zeros for what it has skipped, so there only a hook on each parameter can tell."""

    def note(key: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            usage.note_reached(key)

    notes, usage, modules = built.memory(_Notes), adapter.usage, list(adapter.engine.model.modules())
    notes.experts = [module for module in modules if HAD_INPUT in vars(module)]
    for param in {param for leaf in filter(gathering.is_leaf, modules) for param in leaf.parameters()}:
        if param.requires_grad:
            usage.in_leaves.add(id(param))
            param.register_hook(functools.partial(note, id(param)))
    return built.proceed()


def _missing_under_zero(notes: _Notes, adapter: OptimizerAdapter) -> list[Tensor]:
    reached, adapter.usage.reached = adapter.usage.reached, None
    if reached is None:  # The gradients came by a path that we do not see, such as DeepCompile's.
        return []
    for expert in notes.experts:
        if not vars(expert)[HAD_INPUT]:
            reached.difference_update(map(id, expert.parameters()))
        vars(expert)[HAD_INPUT] = False
    return _not_frozen(adapter, [param for param in adapter.parameters() if id(param) not in reached])


def find_unused(step: Call, adapter: OptimizerAdapter) -> object:
    notes, usage = step.memory(_Notes), adapter.usage
    if isinstance(adapter, ZeroAdapter):
        if adapter.engine.is_unmanaged:
            adapter.complete_gradients()
        _open_poll(notes, adapter, _with_only_zeros(adapter, _missing_under_zero(notes, adapter)))
    elif adapter.family in HALF_FAMILIES:  # Without a reduction, it is the wrapper that fills in zeros.
        usage.unused = _with_only_zeros(adapter, usage.unused) + _not_frozen(adapter, adapter.without_local_gradient())
    else:
        usage.unused = _with_only_zeros(adapter, usage.unused)
    try:
        result = step.proceed()
        if usage.unused and not (notes.is_open or adapter.step.skipped):
            step.acted(moves_without_gradient(adapter.inner))
        return result
    finally:
        usage.unused, notes.is_open = [], False
        if isinstance(adapter, Bf16Adapter):
            adapter.drop_left_gradients()


def compare_after_norm(measure: Call, adapter: OptimizerAdapter) -> object:
    norm = measure.proceed()
    _close_poll(measure.memory(_Notes), adapter)
    return norm


def compare_without_norm(inner_step: Call, adapter: OptimizerAdapter) -> object:
    _close_poll(inner_step.memory(_Notes), adapter)
    return inner_step.proceed()


def hooks_for(run: Run) -> Hooks:
    step = (points.MODEL_STEP if run.family is Family.PLAIN else points.OPTIMIZER_STEP).on(find_unused)
    if run.family not in ZERO_FAMILIES:
        return [step, points.ALLREDUCE.on(compare_after_reduction)]
    hooks = [step, points.ZERO_NORM.on(compare_after_norm), points.INNER_STEP.on(compare_without_norm)]
    return [*hooks, *hooks_noting_reached(run.family), points.BUILT.on(watch_experts, only=Zero3Adapter)]


PATCH = Patch(
    name="unused-params",
    summary="Momentum and weight decay move a parameter that no rank has used.",
    # A 1-bit optimizer exchanges momentum in place of gradients.
    affects=(Affected(EVERY_RELEASE, "any optimizer but a 1-bit one", lambda run: not run.kind.compresses, hooks_for),),
    precondition="a step leaves a trainable parameter unused on all ranks",
    provides=(Role.FIND_UNUSED,),
    wraps=(Role.PRESERVE_FROZEN,),
    requires=(Role.PRESERVE_FROZEN,),  # That leaves them out of the step.
    symptoms=(Symptom.UNUSED, Symptom.UPDATE),
)
