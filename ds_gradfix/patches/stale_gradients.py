"""ZeRO-3 and offload reuse their gradient buffers without clearing them.

A parameter that misses a step, or its first or last micro-batch, gets an old gradient, even an overflowed one.
"""

from __future__ import annotations

from ..compat.hooks import Call, points
from ..compat.hooks.calls import OfParameter, Partition, SetGradient
from ..compat.optimizers.zero3 import Zero3Adapter
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Role, Symptom
from ..utils import graph
from ..utils.types import Tensor
from .patch import Affected, Patch


class _NeverWritten:
    ids: set[int] | None = None  # It is None until the first step.


def _count_if_stale(step: Call, unwritten: list[Tensor]) -> None:
    """A buffer that no step has ever written holds nothing stale."""
    never, ids = step.memory(_NeverWritten), set(map(id, unwritten))
    never.ids = ids if never.ids is None else never.ids & ids
    step.changes_update(len(unwritten) > len(never.ids))


def clear_unwritten_slices(step: Call, adapter: Zero12Adapter) -> object:
    unwritten = [piece for piece in adapter.master_slices if not adapter.was_offloaded(piece.param)]
    for piece in unwritten:
        piece.gradient.zero_()
    _count_if_stale(step, [piece.param for piece in unwritten])
    return step.proceed()


class _Fresh(dict[int, bool]):
    """Says of each parameter with a gradient in this step whether its last one came at the accumulation boundary.

    The keys are ids, since a tensor's own hash is a Python call.
    """


def overwrite_only_first(partition: Partition, adapter: Zero3Adapter) -> object:
    fresh = partition.memory(_Fresh)
    params, earlier = partition.params, len(fresh)
    bucket = dict.fromkeys(map(id, params), adapter.at_boundary)
    fresh.update(bucket)
    new = len(fresh) - earlier
    if new in (0, len(bucket)):  # All are new or none is, so the bucket need not be split.
        with adapter.accumulating(not new):
            return partition.proceed()
    partition.changes_update()
    first_timers, gradients = set(list(fresh)[earlier:]), partition.gradients
    seen = [id(param) not in first_timers for param in params]
    buffers: list[Tensor] = []
    for add in sorted(set(seen)):
        partition.params = [each for each, known in zip(params, seen) if known == add]
        partition.gradients = [each for each, known in zip(gradients, seen) if known == add]
        with adapter.accumulating(add):
            buffers += partition.proceed() or ()
    return buffers


def complete_gradients(step: Call, adapter: Zero3Adapter) -> object:
    fresh = step.memory(_Fresh)
    # If nothing at all was noted, the gradients came by a path that we do not see, such as DeepCompile's.
    unwritten = []
    if fresh and adapter.offloads:
        if missing := [param for param in adapter.parameters() if not fresh.get(id(param))]:
            unwritten = [param for param in missing if id(param) not in fresh]
            step.changes_update(len(missing) > len(unwritten))
            adapter.submit_zero_gradients([param for param in missing if id(param) in fresh])
            adapter.clear_offloaded(unwritten)
    elif 0 < len(fresh) < sum(map(len, adapter.parameter_groups())):
        unwritten = [param for param in adapter.parameters() if id(param) not in fresh]
        for param in unwritten:
            adapter.gradient_buffer(param).zero_()
    _count_if_stale(step, unwritten)
    fresh.clear()
    return step.proceed()


def complete_for_script(access: OfParameter | SetGradient, adapter: Zero3Adapter) -> object:
    """What the step would do for this parameter is done now, so the script reads no old value, and its own stays."""
    fresh, param = access.memory(_Fresh), access.param
    if not (fresh and param.requires_grad) or graph.current_backward() >= 0:  # It may be waiting in a bucket.
        return access.proceed()
    if not adapter.offloads and id(param) not in fresh:
        adapter.gradient_buffer(param).zero_()
        fresh[id(param)] = False
    elif adapter.offloads and adapter.at_boundary and not fresh.get(id(param)):
        adapter.submit_zero_gradients([param])
    return access.proceed()


def forget_gradients(drop: Call, adapter: Zero3Adapter) -> object:
    drop.memory(_Fresh).clear()
    return drop.proceed()


PATCH = Patch(
    name="stale-gradients",
    summary="A parameter gets its previous gradient again, or loses its accumulated one.",
    affects=(
        Affected(
            (">=0.12.3,<0.20",),
            "ZeRO-3, or offload",
            lambda run: run.family is Family.ZERO3 or run.offload,
            [
                points.OPTIMIZER_STEP.on(clear_unwritten_slices, only=Zero12Adapter),
                points.PARTITION_GRADS.on(overwrite_only_first),
                points.OPTIMIZER_STEP.on(complete_gradients, only=Zero3Adapter),
                points.SET_GRADIENT.on(complete_for_script),
                points.GET_GRADIENT.on(complete_for_script),
                points.DROP_SUMS.on(forget_gradients, only=Zero3Adapter),
            ],
        ),
    ),
    precondition="a parameter is left out of a step or a micro-batch",
    provides=(Role.CLEAR_STALE,),
    wraps=(Role.FIND_UNUSED,),  # That would take a stale gradient for one that the script has set.
    symptoms=(Symptom.STALE, Symptom.MISSING),
)
