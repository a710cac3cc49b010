"""A wrapper steps flat buffers, so momentum and decay move the frozen parameters inside them.

A parameter that is frozen in the middle of a step loses its gradient, or its reduction. A group with nothing trainable
crashes initialize(), or under ZeRO-3 shifts the later groups' settings.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..compat import parallel
from ..compat.hooks import Call, Hooks, points
from ..compat.hooks.calls import InnerStep
from ..compat.optimizers.adapter import MasterSlice, OptimizerAdapter, full_size
from ..compat.optimizers.zero3 import Zero3Adapter
from ..run_info import HALF_FAMILIES, Family, Role, Run, Symptom
from ..utils.elementwise import make_first_state, moves_without_gradient, stepping_only, steps_elementwise
from ..utils.lazy import torch
from ..utils.types import Tensor
from . import _frozen_slices
from .patch import EVERY_RELEASE, Affected, Patch

# Up to this many frozen elements are simply copied and put back: 24 MiB with Adam's state.
SMALL = 2**21


def _frozen_among(params: list[Tensor]) -> list[Tensor]:
    return [param for param in params if not param.requires_grad]


@dataclass
class _Frozen:
    """What is frozen in the step under way."""

    throughout: list[Tensor] | None = None  # These were frozen in every backward so far. It is None before the first.
    slices: dict[Tensor, list[MasterSlice]] = field(default_factory=dict)  # The keys are the master weights.
    large: bool = False
    told_of_copy: bool = False
    source_groups: dict[Tensor, int] | None = None  # If ZeRO-3 drops a frozen group, this has each parameter's own.

    def still_frozen(self, adapter: OptimizerAdapter) -> list[Tensor]:
        candidates = adapter.parameters() if self.throughout is None else self.throughout
        self.throughout = _frozen_among(candidates)
        return self.throughout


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
    backward.memory(_Frozen).still_frozen(adapter)
    return backward.proceed()


def reduce_newly_frozen(reduce: Call, adapter: OptimizerAdapter) -> object:
    """DeepSpeed reads requires_grad at the reduction, and so drops the gradient of an earlier micro-batch."""
    throughout = reduce.memory(_Frozen).still_frozen(adapter)
    frozen = _frozen_among(adapter.parameters())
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


def forget_frozen(step: Call, adapter: OptimizerAdapter) -> object:
    step.memory(_Frozen).throughout = None
    return step.proceed()


def leave_out_frozen(step: Call, adapter: OptimizerAdapter) -> object:
    memory = step.memory(_Frozen)
    frozen, memory.throughout, memory.slices = memory.still_frozen(adapter), None, {}
    memory.large = False
    if not adapter.partitioned:
        frozen = [param for param in frozen if param.grad is None]  # A script may set a gradient by hand.
    if frozen:
        step.acted(moves_without_gradient(adapter.inner))
        adapter.discard_gradients(frozen)
        memory.large, frozen_set = sum(map(full_size, frozen)) > SMALL, set(frozen)
        for piece in adapter.master_slices:
            if piece.param in frozen_set:
                memory.slices.setdefault(piece.master, []).append(piece)
    if not ((frozen or memory.source_groups) and isinstance(adapter, Zero3Adapter)):
        return step.proceed()
    with ExitStack() as stack:
        # This lasts only for the step, because a checkpoint must keep the layout that stock DeepSpeed expects.
        if memory.source_groups:
            stack.enter_context(adapter.groups_taken_from(memory.source_groups))
        if frozen:
            stack.enter_context(adapter.weights_copied_after_step())
        return step.proceed()


def preserve_frozen_slices(step: InnerStep, adapter: OptimizerAdapter) -> object:
    memory = step.memory(_Frozen)
    if not (memory.slices or memory.large):
        return step.proceed()
    # A 1-bit optimizer moves a tensor without a gradient too.
    if adapter.family is Family.UNFUSED and not step.kernel_unscales and not adapter.kind.compresses:
        for master in memory.slices:
            master.grad = None  # It is a tensor of its own, which the optimizer then skips.
        return step.proceed()
    elementwise = all(map(steps_elementwise, adapter.inner_optimizers))
    if memory.large and not elementwise and not memory.told_of_copy:
        memory.told_of_copy = True
        adapter.engine.warn(
            f"{type(adapter.inner).__name__} cannot step a part of a flat buffer. To hold the frozen parameters "
            "still, each step copies their weights and optimizer state to host memory and back. To avoid that, leave "
            "them out of the optimizer, or set disable=frozen-params and let them drift."
        )
    # This is innermost, since all other hooks expect whole tensors of master weights.
    return step.proceed_within(_slices_preserved(adapter, memory, elementwise))


@contextmanager
def _slices_preserved(adapter: OptimizerAdapter, memory: _Frozen, elementwise: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for inner, group, master in [each for each in adapter.stepped_masters() if each[2] in memory.slices]:
            spans = _frozen_slices.spans_of(memory.slices[master])
            if elementwise and master.grad is not None:
                make_first_state(inner, group, master)  # Otherwise weight decay would leave a trace in it.
            if elementwise and master.grad is not None and memory.large:
                stepped, edges = _frozen_slices.split_around(spans, master.numel())
                stack.enter_context(_frozen_slices.preserved(master, edges, inner))
                stack.enter_context(stepping_only(inner, group, master, stepped))
            else:
                stack.enter_context(_frozen_slices.preserved(master, spans, inner, on_host=memory.large))
        yield


def hooks_for(run: Run) -> Hooks:
    # A bare loss.backward() reaches only the epilogue.
    hooks = [points.BACKWARD.on(note_frozen), points.BACKWARD_EPILOGUE.on(note_frozen)]
    if run.family is Family.PLAIN or run.family in HALF_FAMILIES:
        hooks.append(points.ALLREDUCE.on(reduce_newly_frozen))
    else:
        asks_requires_grad = run.family is Family.ZERO3 or (run.stage == 1 and run.overlap_comm)
        hooks.append(points.REDUCE.on(reduce_newly_frozen if asks_requires_grad else note_frozen))
    if run.family is Family.PLAIN:
        return [*hooks, points.MODEL_STEP.on(forget_frozen)]
    return [
        *hooks,
        points.OPTIMIZER_INIT.on(note_source_groups if run.family is Family.ZERO3 else keep_frozen_groups),
        points.OPTIMIZER_STEP.on(leave_out_frozen),
        points.INNER_STEP.on(preserve_frozen_slices),
    ]


PATCH = Patch(
    name="frozen-params",
    summary="Frozen parameters keep moving, and an all-frozen group crashes or shifts the learning rates.",
    affects=(Affected(EVERY_RELEASE, "every run", lambda run: True, hooks_for),),
    precondition="the optimizer holds a frozen parameter",
    provides=(Role.PRESERVE_FROZEN,),
    symptoms=(Symptom.FROZEN, Symptom.UPDATE, Symptom.REDUCTION, Symptom.MISSING),
)
