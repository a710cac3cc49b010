"""ZeRO-1/2 starts a new sum of gradients where it should add to the running one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..compat.call import Call
from ..compat.seams import Seam
from ..compat.zero12 import Zero12Adapter
from ..facts import Family
from .patch import Patch


@dataclass
class _Sums:
    # By group. DeepSpeed drops its own reference at a boundary; the step's gradients are views of these.
    at_boundary: dict[int, Any] = field(default_factory=dict)
    being_cut: dict[int, Any] = field(default_factory=dict)


def continue_running_sums(epilogue: Call, optimizer: Zero12Adapter) -> object:
    memory, sums, finished = epilogue.memory(_Sums), optimizer.sums, optimizer.finished_sums
    carried = {group: each for group, each in memory.at_boundary.items() if sums.get(group) is None}
    sums.update(carried)
    # Some releases ask whether the finished sum exists, where they mean the running one.
    unfinished = [group for group, each in sums.items() if each is not None and finished.get(group) is None]
    finished.update(dict.fromkeys(unfinished, ()))
    if carried or unfinished:
        epilogue.acted()
    try:
        return epilogue.proceed()
    finally:
        finished.update({group: None for group in unfinished if not finished[group]})
        memory.at_boundary, memory.being_cut = memory.being_cut, {}
        if memory.at_boundary and optimizer.accumulates_aside:
            for param in optimizer.parameters():
                param.grad_accum = None  # reduced, and so not to be reduced again


def note_sum(cut: Call, optimizer: Zero12Adapter) -> object:
    group = cut.argument("param_group_idx")
    if optimizer.sums.get(group) is not None:
        cut.memory(_Sums).being_cut[group] = optimizer.sums[group]
    return cut.proceed()


def forget_sums(call: Call, optimizer: Zero12Adapter) -> object:
    call.memory(_Sums).at_boundary = {}
    return call.proceed()


PATCH = Patch(
    name="zero2-accumulation",
    summary="Only the last micro-batch counts.",
    releases=(">=0.17.6,<0.20",),
    trigger="ZeRO-1/2 without offload",
    needed=lambda run: run.family is Family.ZERO12 and not run.offload,
    hooks={
        Seam.REDUCE_EPILOGUE: continue_running_sums,
        Seam.CUT_PARTITION: note_sum,
        Seam.OPTIMIZER_STEP: forget_sums,
        Seam.ZERO_GRAD: forget_sums,
    },
    occasion="a step has several backwards",
)
