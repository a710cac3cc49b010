"""With overlap_comm, ZeRO-1/2 refills, releases and reads gradients that another stream is still working on.

Backward fills one of two buffers while the other is reduced. So at each hand-over of a bucket, the reduction waits
for every stream that filled it, and those streams wait for the reductions before it, but never for this one.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

from ..compat.hooks import Call, points
from ..compat.hooks.calls import OfParameter, ReduceBucket
from ..compat.optimizers import streams
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Harm, Role, Run, Symptom
from ..utils.lazy import accelerator
from ..utils.types import Tensor
from .patch import EVERY_RELEASE, Affected, Patch

if TYPE_CHECKING:
    from torch import Event, Stream


class _Order:
    def __init__(self) -> None:
        self.current_stream = accelerator().current_stream
        self.producers: list[Stream] = []  # These have added a gradient since the last hand-over.
        self.writable: Event | None = None  # After this event, the buffer that is being filled is free.
        self.incoming: Tensor | None = None  # This parameter's gradient is being added.
        self.until_added: ExitStack | None = None


def note_producer(add: OfParameter, adapter: Zero12Adapter) -> object:
    order = add.memory(_Order)
    stream = order.current_stream()
    if stream not in order.producers:
        order.producers.append(stream)
        if order.writable is None:
            order.writable = streams.event_on(stream)  # The buffers may just have been allocated on this stream.
        else:
            stream.wait_event(order.writable)
    order.incoming = add.param
    try:
        return add.proceed()
    finally:
        order.incoming = None
        if order.until_added is not None:
            order.until_added.close()
            order.until_added = None


def hand_over(reduce: Call, adapter: Zero12Adapter) -> object:
    order, reduction = reduce.memory(_Order), streams.reduction_stream(adapter)
    if reduction is not None:
        for producer in order.producers:
            reduction.wait_stream(producer)
        for gradient in streams.oversized_gradients(adapter):
            gradient.record_stream(reduction)
    if reduction is None or order.incoming is None:  # DeepSpeed drains the device after the last bucket.
        order.producers, order.writable = [], None
    else:
        stream = order.current_stream()
        order.producers, order.writable = [stream], streams.event_on(reduction)
        stream.wait_event(order.writable)
    return reduce.proceed()


def reduce_in_turn(reduce: Call, adapter: Zero12Adapter) -> object:
    """Without overlap_comm, a bucket is reduced on whichever stream has brought the gradient that no longer fits."""
    order = reduce.memory(_Order)
    stream = order.current_stream()
    for producer in (each for each in order.producers if each != stream):
        stream.wait_stream(producer)
    result = reduce.proceed()
    order.producers, order.writable = ([], None) if order.incoming is None else ([stream], streams.event_on(stream))
    return result


def alternate_buffers(reduce: ReduceBucket, adapter: Zero12Adapter) -> object:
    """Emptying a bucket rewinds it to its first buffer, so the two never alternate."""
    order = reduce.memory(_Order)
    if order.incoming is None or streams.reduction_stream(adapter) is None:
        return reduce.proceed()
    with streams.buffers_alternating(adapter, order.incoming):
        result = reduce.proceed()
    # To hide the rewind, the caller next waits for the reduction that it has just queued. We make it wait for itself.
    order.until_added = ExitStack()
    order.until_added.enter_context(streams.reduction_stream_replaced(adapter, order.current_stream()))
    return result


def _overlaps(run: Run) -> bool:
    # Offload turns contiguous gradients on. Without them, DeepSpeed drains the device for each bucket.
    return run.family is Family.ZERO12 and run.overlap_comm and (run.contiguous_gradients or run.offload)


PATCH = Patch(
    name="overlap-comm",
    summary="Gradients are overwritten while they are being reduced, which gives NaN or silently wrong updates.",
    precaution=True,
    affects=(
        Affected(
            (">=0.17.2,<=0.18.4",),
            "ZeRO-1/2 with overlap_comm and a full bucket",
            _overlaps,
            streams.where_needed(points.REDUCE_BUCKET.on(alternate_buffers)),
            name="rewind",
            exact=True,
        ),
        Affected(
            EVERY_RELEASE,
            "ZeRO-1/2 with overlap_comm and contiguous gradients",
            _overlaps,
            streams.where_needed(points.ADD_TO_BUCKET.on(note_producer), points.REDUCE_BUCKET.on(hand_over)),
            name="order",
        ),
        Affected(
            (">=0.12.3,<0.20",),
            "ZeRO-2 without overlap_comm, if the backward runs on several streams",
            lambda run: run.family is Family.ZERO12 and run.stage == 2 and not run.overlap_comm,
            streams.where_needed(points.ADD_TO_BUCKET.on(note_producer), points.REDUCE_BUCKET.on(reduce_in_turn)),
            name="no overlap",
        ),
    ),
    precondition="one GPU stream falls behind another",
    often_affects=(
        Affected((">=0.12.3,<=0.14.2", ">=0.17.2,<=0.17.4"), "a GPU's gradients fill several buckets", _overlaps),
        Affected(
            (">=0.12.3,<=0.17.4", ">=0.18.5,<=0.18.9"), "a gradient on a GPU exceeds reduce_bucket_size", _overlaps
        ),
        Affected(
            (">=0.19.0,<=0.19.9",),
            "a gradient on a GPU exceeds reduce_bucket_size",
            lambda run: _overlaps(run) and not run.reduce_scatter,
        ),
    ),
    provides=(Role.ORDER_STREAMS,),
    wraps=(Role.RESCALE_REDUCTION,),  # The reduction must also wait for what those patches write.
    symptoms=(Symptom.OTHER, Symptom.REDUCTION, Symptom.NONFINITE),
    harm=Harm.RUIN,
)
