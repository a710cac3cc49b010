"""ZeRO-3's side streams gather weights before the step has written them, and read gradients too early or too late."""

from __future__ import annotations

from ..compat import streams
from ..compat.call import Call, Hook, Hooks
from ..compat.lazy import accelerator
from ..compat.seams import Seam
from ..compat.zero3 import Zero3Adapter
from ..facts import Family, Run
from .patch import EVERY_RELEASE, Patch


def gather_after_update(step: Call, optimizer: Zero3Adapter) -> object:
    result = step.proceed()
    streams.gather_stream(optimizer).wait_stream(accelerator().current_stream())
    step.acted()
    return result


def wait_for_producer(add: Call, optimizer: Zero3Adapter) -> object:
    """DeepSpeed waits for the default stream, wherever the gradient was made."""
    device = add.memory(accelerator)
    stream = device.current_stream()
    if stream != device.default_stream():
        streams.partition_stream(optimizer).wait_stream(stream)
    return add.proceed()


def scan_on_callers_stream(scan: Call, optimizer: Zero3Adapter) -> object:
    """DeepSpeed orders only the default stream behind the scan. The caller needs the answer at once anyway."""
    stream = accelerator().current_stream()
    if stream == accelerator().default_stream():
        return scan.proceed()
    stream.wait_stream(streams.partition_stream(optimizer))
    with streams.partition_stream_replaced(optimizer, stream):
        return scan.proceed()


def keep_until_reduced(partition: Call, optimizer: Zero3Adapter) -> object:
    """DeepSpeed does this too, but not on a rank that owns no part of the parameter."""
    stream = streams.partition_stream(optimizer)
    for param in partition.first:
        if param.grad is not None:
            param.grad.record_stream(stream)
    return partition.proceed()


def hooks_for(run: Run) -> Hooks:
    if not streams.streams_need_ordering():
        return {}
    hooks: dict[Seam, Hook] = {Seam.OPTIMIZER_STEP: gather_after_update, Seam.OVERFLOW_SCAN: scan_on_callers_stream}
    if run.on("<=0.18.7"):
        hooks[Seam.ZERO3_ADD_TO_BUCKET] = wait_for_producer
    if not run.contiguous_gradients:  # otherwise a small gradient lies in the bucket, which is never released
        hooks[Seam.PARTITION_GRADS] = keep_until_reduced
    return hooks


PATCH = Patch(
    name="zero3-streams",
    summary="A forward can see the weights of the step before, and a reduction can read an unfinished gradient.",
    releases=EVERY_RELEASE,
    trigger="ZeRO-3",
    needed=lambda run: run.family is Family.ZERO3,
    hooks=hooks_for,
    occasion="one stream falls behind another",
)
