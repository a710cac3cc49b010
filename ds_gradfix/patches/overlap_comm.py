"""With overlap_comm, ZeRO-1/2 refills, releases and reads gradients that another stream is still working on.

Backward fills one of two buffers while the other is reduced. So at each hand-over of a bucket, the reduction waits
for every stream that filled it, and those streams wait for the reductions before it, but never for this one.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from ..compat import streams
from ..compat.call import Call, Hooks
from ..compat.lazy import accelerator
from ..compat.seams import Seam
from ..compat.zero12 import Zero12Adapter
from ..facts import Family, Run, within
from .patch import EVERY_RELEASE, Patch

# Emptying a bucket rewinds it to its first buffer, so the two never alternate.
_REWINDING = ">=0.17.2,<=0.18.4"


class _Order:
    def __init__(self) -> None:
        self.current_stream = accelerator().current_stream
        self.producers: list[Any] = []  # the streams that have added a gradient since the last hand-over
        self.writable: Any = None  # an event, after which the buffer that is being filled is free
        self.incoming: Any = None  # the parameter that is being added
        self.until_added: ExitStack | None = None


def note_producer(add: Call, optimizer: Zero12Adapter) -> object:
    order = add.memory(_Order)
    stream = order.current_stream()
    if stream not in order.producers:
        order.producers.append(stream)
        if order.writable is None:
            order.writable = streams.event_on(stream)  # the buffers may just have been allocated on this stream
        else:
            stream.wait_event(order.writable)
    order.incoming = add.first
    try:
        return add.proceed()
    finally:
        order.incoming = None
        if order.until_added is not None:
            order.until_added.close()
            order.until_added = None


def hand_over(reduce: Call, optimizer: Zero12Adapter) -> object:
    order, reduction = reduce.memory(_Order), streams.reduction_stream(optimizer)
    if reduction is not None:
        for producer in order.producers:
            reduction.wait_stream(producer)
        for gradient in streams.oversized_gradients(optimizer):
            gradient.record_stream(reduction)
        reduce.acted()
    if reduction is None or order.incoming is None:  # the last bucket: DeepSpeed drains the device after it
        order.producers, order.writable = [], None
    else:
        order.producers, order.writable = [order.current_stream()], streams.event_on(reduction)
        order.producers[0].wait_event(order.writable)
    return reduce.proceed()


def hand_over_and_alternate(reduce: Call, optimizer: Zero12Adapter) -> object:
    order = reduce.memory(_Order)
    if order.incoming is None or streams.reduction_stream(optimizer) is None:
        return hand_over(reduce, optimizer)
    with streams.buffers_alternating(optimizer, order.incoming):
        result = hand_over(reduce, optimizer)
    # To hide the rewind, the caller next waits for the reduction that it has just queued. Let it wait for itself.
    order.until_added = ExitStack()
    order.until_added.enter_context(streams.reduction_stream_replaced(optimizer, order.current_stream()))
    return result


def hooks_for(run: Run) -> Hooks:
    if not streams.streams_need_ordering():
        return {}
    rewinds = within(run.release, _REWINDING)
    return {Seam.ADD_TO_BUCKET: note_producer, Seam.REDUCE_BUCKET: hand_over_and_alternate if rewinds else hand_over}


PATCH = Patch(
    name="overlap-comm",
    summary="Gradients are overwritten while they are being reduced, which gives NaN or finite wrong updates.",
    releases=EVERY_RELEASE,
    trigger="ZeRO-1/2 with overlap_comm and contiguous gradients",
    # Offload turns contiguous gradients on. Without them, DeepSpeed drains the device for each bucket.
    needed=lambda run: run.family is Family.ZERO12 and run.overlap_comm and (run.contiguous_gradients or run.offload),
    hooks=hooks_for,
    occasion="one stream falls behind another",
)
