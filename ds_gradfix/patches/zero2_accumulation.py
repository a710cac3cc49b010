"""ZeRO-1/2 starts a new sum of gradients where it should add to the running one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..compat.hooks import Call, points
from ..compat.hooks.calls import CutPartition
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Role, Symptom
from ..utils.types import Tensor
from .patch import Affected, Patch


@dataclass
class _Sums:
    """Keeps each group's sum, of which the step's gradients are views. DeepSpeed drops its own at a boundary."""

    at_boundary: dict[int, Sequence[Tensor]] = field(default_factory=dict)
    being_cut: dict[int, Sequence[Tensor]] = field(default_factory=dict)
    groups: set[int] = field(default_factory=set)  # Newer releases accumulate some groups in the finished sum itself.


def continue_running_sums(epilogue: Call, adapter: Zero12Adapter) -> object:
    memory, sums, finished = epilogue.memory(_Sums), adapter.sums, adapter.finished_sums
    carried = {group: each for group, each in memory.at_boundary.items() if sums.get(group) is None}
    sums.update(carried)
    # A sum that the script has discarded must not pass for one that is under way.
    finished.update({group: None for group in memory.groups if sums.get(group) is None})
    # Some releases ask whether the finished sum exists, where they mean the running one.
    unfinished = [group for group, each in sums.items() if each is not None and finished.get(group) is None]
    finished.update(dict.fromkeys(unfinished, ()))
    if carried or (unfinished and adapter.engine.has_old_backward):
        epilogue.changes_update()
    try:
        return epilogue.proceed()
    finally:
        finished.update({group: None for group in unfinished if not finished[group]})
        memory.at_boundary, memory.being_cut = memory.being_cut, {}
        if memory.at_boundary and adapter.accumulates_aside:
            adapter.forget_local_sums()  # They are reduced now, and must not be reduced again.


def note_sum(cut: CutPartition, adapter: Zero12Adapter) -> object:
    if (group := cut.group) is not None and (running := adapter.sums.get(group)) is not None:
        memory = cut.memory(_Sums)
        memory.being_cut[group] = running
        memory.groups.add(group)
    return cut.proceed()


def forget_sums(call: Call, adapter: Zero12Adapter) -> object:
    call.memory(_Sums).at_boundary = {}
    return call.proceed()


PATCH = Patch(
    name="zero2-accumulation",
    summary="Only the last micro-batch of each step counts.",
    affects=(
        Affected(
            (">=0.17.6,<0.20",),
            "ZeRO-1/2 without offload",
            lambda run: run.family is Family.ZERO12 and not run.offload,
            [
                points.REDUCE_EPILOGUE.on(continue_running_sums),
                points.CUT_PARTITION.on(note_sum),
                points.OPTIMIZER_STEP.on(forget_sums, only=Zero12Adapter),
                points.DROP_SUMS.on(forget_sums, only=Zero12Adapter),
            ],
        ),
    ),
    precondition="a step has several backwards, which from 0.18.3 on must all count as its boundary",
    provides=(Role.ACCUMULATE,),
    wraps=(Role.WIDEN_SUM,),
    symptoms=(Symptom.MICRO_BATCHES, Symptom.MISSING),
    always_affects=(
        Affected(
            (">=0.17.6,<=0.18.2",),
            "ZeRO-2 with accumulation",
            lambda run: run.stage == 2 and run.backwards_in_a_step > 1,
        ),
    ),
    spares_trainer=True,
)
