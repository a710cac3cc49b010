"""Where the ZeRO optimizers keep their streams, and what is in flight on them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ...utils.lazy import accelerator, torch
from ...utils.shadow import shadowed
from ...utils.types import Tensor
from ..hooks.points import Hook, Hooks
from .adapter import OptimizerAdapter


def streams_need_ordering() -> bool:
    """Returns False on the CPU, and on a device that tracks dependencies itself."""
    device = accelerator()
    return not getattr(device, "resolves_data_dependency", device.is_synchronized_device)()


def where_needed(*hooks: Hook) -> Callable[[object], Hooks]:
    """Gives these hooks only to a device that needs them. It asks the device once an engine is built."""
    return lambda run: hooks if streams_need_ordering() else ()


def running_on(stream: torch.Stream | None) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else accelerator().stream(stream)


def event_on(stream: torch.Stream) -> torch.Event:
    event = accelerator().Event()
    event.record(stream)
    return event


# ZeRO-1/2


def reduction_stream(adapter: OptimizerAdapter) -> torch.Stream | None:
    """Returns None where the engine has overruled overlap_comm, as it does in a pipeline."""
    return adapter.wrapper.reduction_stream if adapter.wrapper.overlap_comm else None


def reduction_stream_replaced(adapter: OptimizerAdapter, stream: torch.Stream) -> AbstractContextManager[None]:
    return shadowed(adapter.wrapper, reduction_stream=stream)


def oversized_gradients(adapter: OptimizerAdapter) -> list[Tensor]:
    """Lists the gradients that wait to be reduced in place, because they do not fit into a bucket."""
    waiting = adapter.wrapper.extra_large_param_to_reduce  # From 0.17.2 there is one for each dtype.
    params = waiting.values() if isinstance(waiting, dict) else [waiting]
    gradients = [adapter.wrapper.get_gradient_for_reduction(param) for param in params if param is not None]
    return [gradient for gradient in gradients if gradient is not None]


@contextmanager
def buffers_alternating(adapter: OptimizerAdapter, incoming: Tensor) -> Iterator[None]:
    """Wraps a reduction that makes room for `incoming`. Each bucket that it empties moves on to its other buffer."""
    buckets = adapter.wrapper.ipg_buckets
    before = [(bucket, bucket.index, bucket.elements) for bucket in buckets.values()]
    yield
    switched_by_caller = buckets[adapter.wrapper.get_param_comm_dtype(incoming)]
    for bucket, index, elements in before:
        emptied = elements and not bucket.elements
        bucket.index = 1 - index if emptied and bucket is not switched_by_caller else index


# ZeRO-3. Without overlap_comm, both of its streams are the default one.


def partition_stream(adapter: OptimizerAdapter) -> torch.Stream:
    return adapter.wrapper.reduce_and_partition_stream


def partition_stream_replaced(adapter: OptimizerAdapter, stream: torch.Stream) -> AbstractContextManager[None]:
    return shadowed(adapter.wrapper, reduce_and_partition_stream=stream)


def gather_stream(adapter: OptimizerAdapter) -> torch.Stream:
    return adapter.wrapper.parameter_offload._DeepSpeedZeRoOffload__allgather_stream
