"""Widens each race's window on a real device, by keeping one stream busy at the worst moment."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...utils.lazy import accelerator
from ...utils.shadow import shadowed
from .workload import Workload

STALL_SIZE = 4096  # A few products of this size take a GPU tens of milliseconds, far longer than the host needs.
_STALL_PRODUCTS = 8
_ALLOCATIONS = 32  # This is more than the free blocks that the allocator might prefer.


@contextmanager
def held_in_order() -> Iterator[None]:
    """Synchronizes the device at every change of stream, so that no race can happen."""
    device = accelerator()
    use_stream = device.stream

    @contextmanager
    def use_alone(stream: Any) -> Iterator[None]:
        device.synchronize()
        with use_stream(stream):
            yield
        device.synchronize()

    with shadowed(device, stream=use_alone):
        yield


class Pressure:
    """Ways to slow one stream of a workload down, so that a missing wait does visible damage."""

    def __init__(self, workload: Workload, size: int) -> None:
        self._workload = workload
        self._factor = torch.zeros(size, size, device=workload.trainee.device)
        self._products: dict[Any, torch.Tensor] = {}  # by stream

    def stall(self, *ignored: object) -> None:
        """Keeps the current stream busy, without blocking the host."""
        stream = accelerator().current_stream()
        if stream not in self._products:
            self._products[stream] = torch.zeros_like(self._factor)
        for _ in range(_STALL_PRODUCTS):
            self._products[stream].addmm_(self._factor, self._factor)

    @contextmanager
    def slow_reduction(self) -> Iterator[None]:
        """Exposes a bucket that is refilled, or a gradient that is released, before its reduction has ended."""
        self._workload.after_gradients(self._workload.trainee.params.values(), self._overwrite_released)
        with shadowed(torch.distributed, **{name: self._after_stall(name) for name in ("all_reduce", "reduce")}):
            yield

    @contextmanager
    def slow_compute(self) -> Iterator[None]:
        """Exposes a reader that does not wait for a gradient on the second stream, or for the updated weights."""
        for param in self._workload.side_params:
            param.register_hook(self.stall)
        with self._workload.trainee.adapter.inner.register_step_post_hook(self.stall):
            yield

    def _after_stall(self, name: str) -> Callable[..., Any]:
        original = getattr(torch.distributed, name)

        def collective(*args: Any, **kwargs: Any) -> Any:
            self.stall()
            return original(*args, **kwargs)

        return collective

    def _overwrite_released(self) -> None:
        """Fills the memory of any gradient that has just been released with NaN."""
        head = self._workload.trainee.model.head
        size, device = head.in_features * head.out_features, self._workload.trainee.device
        taken = [torch.empty(size, dtype=head.weight.dtype, device=device) for _ in range(_ALLOCATIONS)]
        for tensor in taken:
            tensor.fill_(math.nan)


PRESSURES = {"a slow reduction": Pressure.slow_reduction, "slow compute": Pressure.slow_compute}
