"""ZeRO-1/2 with offload uses the micro-batch's number to start, extend or publish a parameter's gradient sum.

That drops middle micro-batches, and is wrong for a parameter that misses one. We track each parameter instead.
"""

from ..compat.hooks import Call, points
from ..compat.hooks.calls import OfParameter
from ..compat.optimizers.offload import DROPS_MIDDLE, SUMS_BY_OWN_COUNT, OffloadedSums
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Role, Symptom
from ..utils.types import Tensor
from .patch import Affected, Patch


class _Published(dict[Tensor, bool]):
    """Says of each parameter with a gradient whether its sum is published to the optimizer, or parked on the CPU."""


def accumulate(keep: OfParameter, adapter: Zero12Adapter) -> object:
    if adapter.tracks_offloaded_sums:
        return keep.proceed()
    sums = OffloadedSums(adapter)
    param, boundary, memory = keep.param, adapter.at_boundary, keep.memory(_Published)
    published, memory[param] = memory.get(param), boundary
    if sums.sums_on_device(param):
        return keep.proceed()
    keep.changes_update(sums.would_miss(param, published))
    if published is not None:
        (sums.add_published if published else sums.add_parked)(param)
    if not boundary:
        sums.park(param)
    with sums.own_accumulation_off():
        return keep.proceed()


def publish_the_rest(step: Call, adapter: Zero12Adapter) -> object:
    memory = step.memory(_Published)
    if parked := [param for param, published in memory.items() if not published]:
        OffloadedSums(adapter).submit_zero_gradients(parked)
        step.changes_update()
    memory.clear()
    return step.proceed()


def forget_sums(drop: Call, adapter: Zero12Adapter) -> object:
    drop.memory(_Published).clear()
    return drop.proceed()


PATCH = Patch(
    name="offload-accumulation",
    summary="Micro-batches are dropped from the sum, or the previous step's gradient is added to it.",
    affects=(
        Affected(
            (">=0.12.3,<0.20",),
            "ZeRO-1/2 with offload",
            lambda run: run.family is Family.ZERO12 and run.offload,
            [
                points.KEEP_PARTITION.on(accumulate),
                points.OPTIMIZER_STEP.on(publish_the_rest, only=Zero12Adapter),
                points.DROP_SUMS.on(forget_sums, only=Zero12Adapter),
            ],
        ),
    ),
    precondition="a step has several backwards, and the script sets its boundary or leaves a parameter out of one",
    provides=(Role.ACCUMULATE,),
    wraps=(Role.CLEAR_STALE,),
    symptoms=(Symptom.MICRO_BATCHES, Symptom.MISSING),
    always_affects=(
        Affected((DROPS_MIDDLE,), "three or more micro-batches", lambda run: run.accumulation_steps > 2),
        Affected(
            (SUMS_BY_OWN_COUNT,),
            "a framework's boundaries",
            lambda run: run.backwards_in_a_step > run.accumulation_steps,
        ),
    ),
)
