"""ZeRO-3's side streams gather weights before the step has written them, and read gradients too early or too late."""

from ..compat.hooks import Call, Hooks, points
from ..compat.hooks.calls import Partition
from ..compat.optimizers import streams
from ..compat.optimizers.zero3 import Zero3Adapter
from ..run_info import Family, Role, Run, Symptom
from ..utils.lazy import accelerator
from .patch import EVERY_RELEASE, Affected, Patch


def gather_after_update(step: Call, adapter: Zero3Adapter) -> object:
    result = step.proceed()
    streams.gather_stream(adapter).wait_stream(accelerator().current_stream())
    return result


def gather_after_copy(gather: Call, adapter: Zero3Adapter) -> object:
    """hpZ writes a weight's second copy when it is released, and may gather from that copy straight away."""
    streams.gather_stream(adapter).wait_stream(accelerator().current_stream())
    return gather.proceed()


def wait_for_producer(add: Call, adapter: Zero3Adapter) -> object:
    """DeepSpeed waits for the default stream, wherever the gradient was made."""
    device = add.memory(accelerator)
    stream = device.current_stream()
    if stream != device.default_stream():
        streams.partition_stream(adapter).wait_stream(stream)
    return add.proceed()


def scan_on_callers_stream(scan: Call, adapter: Zero3Adapter) -> object:
    """DeepSpeed orders only the default stream behind the scan. The caller needs the answer at once anyway."""
    stream = accelerator().current_stream()
    if stream == accelerator().default_stream():
        return scan.proceed()
    stream.wait_stream(streams.partition_stream(adapter))
    with streams.partition_stream_replaced(adapter, stream):
        return scan.proceed()


def keep_until_reduced(partition: Partition, adapter: Zero3Adapter) -> object:
    """DeepSpeed does this too, but not on a rank that owns no part of the parameter."""
    stream = streams.partition_stream(adapter)
    for param in partition.params:
        if param.grad is not None:
            param.grad.record_stream(stream)
    return partition.proceed()


def hooks_for(run: Run) -> Hooks:
    hooks = [
        points.OPTIMIZER_STEP.on(gather_after_update, only=Zero3Adapter),
        points.OVERFLOW_SCAN.on(scan_on_callers_stream, only=Zero3Adapter),
    ]
    if not run.contiguous_gradients:  # Otherwise a small gradient lies in the bucket, which is never released.
        hooks.append(points.PARTITION_GRADS.on(keep_until_reduced))
    return hooks if streams.streams_need_ordering() else ()


PATCH = Patch(
    name="zero3-streams",
    summary="A forward can see the weights of the step before, and a reduction can read an unfinished gradient.",
    precaution=True,
    affects=(
        Affected(EVERY_RELEASE, "ZeRO-3", lambda run: run.family is Family.ZERO3, hooks_for, name="order"),
        Affected(
            (">=0.12.3,<=0.18.7",),
            "ZeRO-3 with a backward on several streams",
            lambda run: run.family is Family.ZERO3,
            streams.where_needed(points.ZERO3_ADD_TO_BUCKET.on(wait_for_producer)),
            name="producer",
        ),
        Affected(
            (">=0.13.2,<=0.13.4",),
            "hpZ",
            lambda run: run.family is Family.ZERO3 and run.hpz,
            streams.where_needed(points.GATHER_WEIGHTS.on(gather_after_copy)),
            name="hpz",
        ),
    ),
    precondition="one GPU stream falls behind another",
    wraps=(Role.CLEAR_STALE, Role.SKIP),
    symptoms=(Symptom.OTHER, Symptom.REDUCTION, Symptom.NONFINITE, Symptom.GATHER),
)
