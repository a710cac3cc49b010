"""ZeRO-3 and offload reuse their gradient buffers without clearing them.

A parameter that misses a step, or its first or last micro-batch, gets an old gradient, even an overflowed one.
"""

from __future__ import annotations

from typing import Any

from ..compat.call import Call, Hooks
from ..compat.seams import Seam
from ..compat.zero3 import Zero3Adapter
from ..compat.zero12 import Zero12Adapter
from ..facts import Family, Run
from .patch import Patch


def clear_unwritten_slices(step: Call, optimizer: Zero12Adapter) -> object:
    for piece in optimizer.master_slices:
        if not optimizer.was_offloaded(piece.param):
            piece.of(piece.master.grad).zero_()
            step.acted()
    return step.proceed()


class _Fresh(dict[int, bool]):
    """For each parameter with a gradient in this step: whether its last one came at the boundary.

    By id(), since a tensor's own hash is a Python call.
    """


def overwrite_only_first(partition: Call, optimizer: Zero3Adapter) -> object:
    fresh = partition.memory(_Fresh)
    params, gradients = partition.argument("params_to_release"), partition.argument("grad_partitions")
    keys = list(map(id, params))
    seen = list(map(fresh.__contains__, keys))
    fresh.update(dict.fromkeys(keys, optimizer.at_boundary))
    if len(set(seen)) == 1:  # the usual bucket, which need not be split
        with optimizer.accumulating(seen[0]):
            return partition.proceed()
    buffers: list[Any] = []
    for add in sorted(set(seen)):
        partition.replace("params_to_release", [each for each, known in zip(params, seen) if known == add])
        partition.replace("grad_partitions", [each for each, known in zip(gradients, seen) if known == add])
        with optimizer.accumulating(add):
            buffers += partition.proceed() or ()
    return buffers


def complete_gradients(step: Call, optimizer: Zero3Adapter) -> object:
    fresh = step.memory(_Fresh)
    # With nothing at all noted, the gradients came by a path that we do not see, such as DeepCompile's.
    if fresh and optimizer.offloads:
        if missing := [param for param in optimizer.parameters() if not fresh.get(id(param))]:
            optimizer.hand_in_zeros(missing)
            step.acted()
    elif 0 < len(fresh) < sum(map(len, optimizer.parameter_groups())):
        for param in optimizer.parameters():
            if id(param) not in fresh:
                optimizer.gradient_buffers[param.ds_id].zero_()
                step.acted()
    return start_afresh(step, optimizer)


def start_afresh(call: Call, optimizer: Zero3Adapter) -> object:
    call.memory(_Fresh).clear()
    return call.proceed()


def hooks_for(run: Run) -> Hooks:
    if run.family is Family.ZERO12:
        return {Seam.OPTIMIZER_STEP: clear_unwritten_slices}
    return {
        Seam.PARTITION_GRADS: overwrite_only_first,
        Seam.OPTIMIZER_STEP: complete_gradients,
        Seam.ZERO_GRAD: start_afresh,
    }


PATCH = Patch(
    name="stale-gradients",
    summary="A parameter gets its previous gradient again, or loses its sum.",
    releases=(">=0.12.3,<0.20",),
    trigger="ZeRO-3, or offload",
    needed=lambda run: run.family is Family.ZERO3 or run.offload,
    hooks=hooks_for,
    occasion="a parameter is left out of a step or a micro-batch",
)
