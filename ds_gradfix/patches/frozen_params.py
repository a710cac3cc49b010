"""A wrapper steps flat buffers, so momentum and decay move the frozen parameters inside them.
A buffer has one step count, so Adam's first steps after a thaw lack their bias correction.

A parameter that is frozen in the middle of a step loses its gradient, or its reduction. A group with nothing trainable
crashes initialize(), or under ZeRO-3 shifts the later groups' settings.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..compat import parallel
from ..compat.hooks import Call, Hooks, points
from ..compat.hooks.calls import InnerStep
from ..compat.optimizers.adapter import MasterSlice, OptimizerAdapter, full_size
from ..compat.optimizers.zero3 import Zero3Adapter
from ..run_info import HALF_FAMILIES, Family, OptimizerKind, Role, Run, Symptom
from ..utils import elementwise
from ..utils.introspection import stepping_class
from ..utils.lazy import torch
from ..utils.types import Tensor
from . import _frozen_slices, _missed_steps
from .patch import EVERY_RELEASE, Affected, Patch

# An optimizer that cannot step a part has up to this many elements copied on the device: 24 MiB with Adam's state.
SMALL = 2**21
_IDLE = -1  # In place of a lag, this marks the slices that are not stepped.


@dataclass
class _Frozen:
    """What the step under way leaves out."""

    frozen: list[Tensor] = field(default_factory=list)
    idle: set[Tensor] | None = None  # These are frozen or unused. It is None until the first inner step.
    # For each master, these are its slices by the number of steps that they have missed, if any.
    slices: dict[Tensor, dict[int, list[MasterSlice]]] = field(default_factory=dict)
    large: bool = False
    told_of_copy: bool = False
    source_groups: dict[Tensor, int] | None = None  # If ZeRO-3 drops a frozen group, this has each parameter's own.

    def sort_slices(self, adapter: OptimizerAdapter) -> None:
        missed, self.slices = adapter.usage.missed, {}
        self.idle = idle = {*self.frozen, *adapter.usage.unused}
        self.large = sum(map(full_size, idle)) > SMALL
        for piece in adapter.master_slices:
            if lag := _IDLE if piece.param in idle else missed[piece.param]:
                self.slices.setdefault(piece.master, defaultdict(list))[lag].append(piece)


def _counts_steps(adapter: OptimizerAdapter) -> bool:
    return any("step" in state for inner in adapter.inner_optimizers for state in getattr(inner, "state", {}).values())


@contextmanager
def _thawed(params: list[Tensor]) -> Iterator[None]:
    for param in params:
        param.requires_grad_(True)
    try:
        yield
    finally:
        for param in params:
            param.requires_grad_(False)


def _trainable(group: dict[str, Any]) -> list[Tensor]:
    return [param for param in group["params"] if param.requires_grad and full_size(param)]


def keep_frozen_groups(build: Call, adapter: OptimizerAdapter) -> object:
    """Lends each all-frozen group one small parameter. Dropping the group would put schedulers out of step."""
    ranks = parallel.data_parallel_size(adapter.engine)

    def cost(param: Tensor) -> tuple[bool, int]:
        partition = 2 * -(-param.numel() // (2 * ranks))
        return param.numel() <= partition * (ranks - 1), param.numel()  # Some releases need a piece on every rank.

    frozen_groups = [group["params"] for group in adapter.engine.user_optimizer.param_groups if not _trainable(group)]
    lent = [min(candidates, key=cost) for group in frozen_groups if (candidates := list(filter(torch.numel, group)))]
    if lent:
        build.acted()
    with _thawed(lent):
        return build.proceed()


def note_source_groups(build: Call, adapter: OptimizerAdapter) -> object:
    groups = adapter.engine.user_optimizer.param_groups
    if not all(map(_trainable, groups)):
        sources = {param: index for index, group in enumerate(groups) for param in group["params"]}
        build.memory(_Frozen).source_groups = sources
    return build.proceed()


def note_frozen(backward: Call, adapter: OptimizerAdapter) -> object:
    adapter.usage.still_frozen(adapter.parameters)
    return backward.proceed()


def reduce_newly_frozen(reduce: Call, adapter: OptimizerAdapter) -> object:
    """DeepSpeed reads requires_grad at the reduction, and so drops the gradient of an earlier micro-batch."""
    throughout = adapter.usage.still_frozen(adapter.parameters)
    frozen = [param for param in adapter.parameters() if not param.requires_grad]
    if len(frozen) == len(throughout):
        return reduce.proceed()
    known = set(throughout)
    newly = [param for param in frozen if param not in known]
    if not adapter.partitioned:  # The reduction would give zeros to a parameter that no rank has used.
        used = parallel.max_over_replicas(adapter.engine, [param.grad is not None for param in newly])
        newly = [param for param, was_used in zip(newly, used) if was_used]
    if newly:
        reduce.acted()
    with _thawed(newly):
        return reduce.proceed()


def leave_out_frozen(step: Call, adapter: OptimizerAdapter) -> object:
    memory, usage = step.memory(_Frozen), adapter.usage
    frozen = [] if adapter.family is Family.PLAIN else usage.still_frozen(adapter.parameters)
    if not adapter.partitioned:
        frozen = [param for param in frozen if param.grad is None]  # A script may set a gradient by hand.
    memory.frozen, memory.idle, usage.frozen = frozen, None, None
    last_counts = step.memory(_missed_steps.LastCounts)
    usage.missed = last_counts.valid_lags(adapter)
    if not (frozen or usage.unused or usage.missed or memory.source_groups):
        last_counts.note(adapter)
        return step.proceed()
    if frozen:
        step.changes_update(elementwise.moves_without_gradient(adapter.inner))
        adapter.discard_gradients(frozen)
    with ExitStack() as stack:
        # This lasts only for the step, because a checkpoint must keep the layout that stock DeepSpeed expects.
        if memory.source_groups and isinstance(adapter, Zero3Adapter):
            stack.enter_context(adapter.groups_taken_from(memory.source_groups))
        if (frozen or usage.unused or usage.missed) and isinstance(adapter, Zero3Adapter):
            stack.enter_context(adapter.weights_copied_after_step())
        result = step.proceed()
    if memory.idle and adapter.has_flat_masters and _counts_steps(adapter):
        usage.missed.update(memory.idle)
    last_counts.note(adapter)
    return result


def step_only_the_rest(step: InnerStep, adapter: OptimizerAdapter) -> object:
    memory = step.memory(_Frozen)
    if not (memory.frozen or adapter.usage.unused or adapter.usage.missed):
        return step.proceed()
    if memory.idle is None:
        memory.sort_slices(adapter)
    # Muon and the 1-bit optimizers move a tensor without a gradient too.
    if not (adapter.has_flat_masters or step.kernel_unscales) and adapter.kind is OptimizerKind.ORDINARY:
        for master in memory.slices:
            master.grad = None  # It is a tensor of its own, which the optimizer then skips.
        return step.proceed()
    in_parts = adapter.has_flat_masters and all(map(elementwise.steps_elementwise, adapter.inner_optimizers))
    if memory.large and not in_parts and not memory.told_of_copy:
        memory.told_of_copy = True
        adapter.engine.warn(
            f"{type(adapter.inner).__name__} cannot step a part of a flat buffer. To hold the frozen and the unused "
            "parameters still, each step copies their weights and optimizer state to host memory and back. To avoid "
            "that, leave them out of the optimizer, or set disable=frozen-params and let them drift."
        )
    # This is innermost, since all other hooks expect whole tensors of master weights.
    return step.proceed_within(_slices_left_out(adapter, memory, in_parts))


@contextmanager
def _slices_left_out(adapter: OptimizerAdapter, memory: _Frozen, in_parts: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for inner, group, master in [each for each in adapter.stepped_masters() if each[2] in memory.slices]:
            by_lag = {lag: _frozen_slices.spans_of(pieces) for lag, pieces in memory.slices[master].items()}
            idle = by_lag.pop(_IDLE, [])
            if not in_parts or master.grad is None:
                stack.enter_context(_frozen_slices.preserved(master, idle, inner, on_host=memory.large))
                is_large = sum(end - start for spans in by_lag.values() for start, end in spans) > SMALL
                stack.enter_context(_frozen_slices.with_own_counts(master, by_lag, inner, group, is_large))
                continue
            elementwise.make_first_state(inner, group, master)  # Otherwise weight decay would leave a trace in it.
            stepped, edges = _frozen_slices.split_around(idle, master.numel())
            lags = _frozen_slices.with_lags(stepped, {span: lag for lag, spans in by_lag.items() for span in spans})
            stack.enter_context(_frozen_slices.preserved(master, edges, inner))
            stack.enter_context(elementwise.stepping_only(inner, group, master, lags))
        yield


def count_each_tensor(step: InnerStep, adapter: OptimizerAdapter) -> object:
    """Without a wrapper, FusedAdam would take its count from whichever tensor is the last with a gradient."""
    if stepping_class(adapter.inner) != "deepspeed.FusedAdam":
        return step.proceed()
    return step.proceed_within(elementwise.counting_each_tensor(adapter.inner))


def hooks_for(run: Run) -> Hooks:
    # A bare loss.backward() reaches only the epilogue.
    hooks = [points.BACKWARD.on(note_frozen), points.BACKWARD_EPILOGUE.on(note_frozen)]
    if run.family is Family.PLAIN or run.family in HALF_FAMILIES:
        hooks.append(points.ALLREDUCE.on(reduce_newly_frozen))
    else:
        asks_requires_grad = run.family is Family.ZERO3 or (run.stage == 1 and run.overlap_comm)
        hooks.append(points.REDUCE.on(reduce_newly_frozen if asks_requires_grad else note_frozen))
    if run.family is Family.PLAIN:
        inner = [points.INNER_STEP.on(step_only_the_rest), points.INNER_STEP.on(count_each_tensor)]
        return [*hooks, points.MODEL_STEP.on(leave_out_frozen), *inner]
    return [
        *hooks,
        points.OPTIMIZER_INIT.on(note_source_groups if run.family is Family.ZERO3 else keep_frozen_groups),
        points.OPTIMIZER_STEP.on(leave_out_frozen),
        points.INNER_STEP.on(step_only_the_rest),
        points.COPY_STATE.on(_missed_steps.remember_counts),
        points.REPLACE_STATE.on(_missed_steps.recall_counts),
        points.SAVE_CHECKPOINT.on(_missed_steps.save_counts),
        points.LOAD_CHECKPOINT.on(_missed_steps.load_counts),
    ]


PATCH = Patch(
    name="frozen-params",
    summary="Frozen parameters keep moving, thawed ones leap, and an all-frozen group crashes or shifts the rates.",
    affects=(Affected(EVERY_RELEASE, "every run", lambda run: True, hooks_for),),
    precondition="the optimizer holds a frozen parameter",
    provides=(Role.PRESERVE_FROZEN,),
    symptoms=(Symptom.FROZEN, Symptom.UPDATE, Symptom.REDUCTION, Symptom.MISSING),
)
