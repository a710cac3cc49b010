"""A wrapper steps flat buffers, so momentum and decay move the frozen parameters inside them.

A group with nothing trainable crashes initialize(), or under ZeRO-3 shifts the later groups' settings.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..compat.adapter import MasterSlice, OptimizerAdapter, full_size
from ..compat.call import Call, Hooks
from ..compat.lazy import torch
from ..compat.parallel import data_parallel_size
from ..compat.seams import Seam
from ..compat.zero3 import Zero3Adapter
from ..facts import ONEBIT_OPTIMIZERS, Family, Run
from .patch import EVERY_RELEASE, Patch


@dataclass
class _Frozen:
    slices: dict[Any, list[MasterSlice]] = field(default_factory=dict)  # by master, for the step under way
    source_groups: dict[Any, int] | None = None  # ZeRO-3 with an all-frozen group: each parameter's own group


def _trainable(group: dict[str, Any]) -> list[Any]:
    return [param for param in group["params"] if param.requires_grad and full_size(param)]


def keep_frozen_groups(build: Call, optimizer: OptimizerAdapter) -> object:
    """Lends each all-frozen group one small parameter. Dropping the group would put schedulers out of step."""
    ranks = data_parallel_size(optimizer.engine)

    def cost(param: Any) -> tuple[bool, int]:
        partition = 2 * -(-param.numel() // (2 * ranks))
        return param.numel() <= partition * (ranks - 1), param.numel()  # some releases need a piece on every rank

    frozen_groups = [group["params"] for group in build.first.param_groups if not _trainable(group)]
    lent = [min(candidates, key=cost) for group in frozen_groups if (candidates := list(filter(torch.numel, group)))]
    for param in lent:
        param.requires_grad_(True)
        build.acted()
    try:
        return build.proceed()
    finally:
        for param in lent:
            param.requires_grad_(False)


def note_source_groups(build: Call, optimizer: Zero3Adapter) -> object:
    groups = build.argument("init_optimizer", optimizer.engine.basic_optimizer).param_groups
    if not all(map(_trainable, groups)):
        sources = {param: index for index, group in enumerate(groups) for param in group["params"]}
        build.memory(_Frozen).source_groups = sources
    return build.proceed()


def leave_out_frozen(step: Call, optimizer: OptimizerAdapter) -> object:
    memory = step.memory(_Frozen)
    frozen = [param for group in optimizer.parameter_groups() for param in group if not param.requires_grad]
    memory.slices = {}
    if frozen:
        optimizer.discard_gradients(frozen)
    if frozen and optimizer.family is not Family.PLAIN:
        step.acted()
        for piece in optimizer.master_slices:
            if not piece.param.requires_grad:
                memory.slices.setdefault(piece.master, []).append(piece)
    with ExitStack() as stack:
        if isinstance(optimizer, Zero3Adapter):
            # Only during the step: a checkpoint must keep the layout that stock DeepSpeed expects.
            if memory.source_groups:
                stack.enter_context(optimizer.groups_taken_from(memory.source_groups))
            if frozen:
                stack.enter_context(optimizer.weights_copied_after_step())
        return step.proceed()


@contextmanager
def _held_still(master: Any, pieces: list[MasterSlice], states: list[Any]) -> Iterator[None]:
    """Puts back the pieces' weights and optimizer state. State that the step creates starts at zero."""

    def tensors() -> dict[object, Any]:
        found = {key: value for state in states for key, value in state.get(master, {}).items()}
        return {None: master, **{k: v for k, v in found.items() if torch.is_tensor(v) and v.shape == master.shape}}

    if master.grad is not None:
        for piece in pieces:
            piece.of(master.grad).zero_()
    saved = {key: [piece.of(tensor).clone() for piece in pieces] for key, tensor in tensors().items()}
    yield
    for key, tensor in tensors().items():
        for index, piece in enumerate(pieces):
            if key in saved:
                piece.of(tensor).copy_(saved[key][index])
            else:
                piece.of(tensor).zero_()


def hold_frozen_slices(step: Call, optimizer: OptimizerAdapter) -> object:
    frozen = step.memory(_Frozen).slices
    if not frozen:
        return step.proceed()
    inners = optimizer.inner_optimizers
    compresses = type(optimizer.inner).__name__.lower() in ONEBIT_OPTIMIZERS  # moves a tensor without a gradient too
    with ExitStack() as stack:
        for master in (master for inner in inners for group in inner.param_groups for master in group["params"]):
            if master not in frozen:
                continue
            if optimizer.family is Family.UNFUSED and not step.kwargs and not compresses:
                master.grad = None  # a tensor of its own, which the optimizer then passes over
            else:
                stack.enter_context(_held_still(master, frozen[master], [inner.state for inner in inners]))
        return step.proceed()


def hooks_for(run: Run) -> Hooks:
    if run.family is Family.PLAIN:
        return {Seam.MODEL_STEP: leave_out_frozen}
    hooks = {Seam.OPTIMIZER_STEP: leave_out_frozen, Seam.INNER_STEP: hold_frozen_slices}
    return {**hooks, Seam.OPTIMIZER_INIT: note_source_groups if run.family is Family.ZERO3 else keep_frozen_groups}


PATCH = Patch(
    name="frozen-params",
    summary="Frozen parameters keep moving, and an all-frozen group crashes or shifts the learning rates.",
    releases=EVERY_RELEASE,
    trigger="every run",
    needed=lambda run: True,
    hooks=hooks_for,
    occasion="the optimizer holds a frozen parameter",
)
