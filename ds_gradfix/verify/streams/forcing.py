"""Widens each race's window on a real device, by keeping one stream busy at the worst moment."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from ...utils.lazy import accelerator
from ...utils.shadow import shadowed
from .workload import Workload

STALL_SIZE = 4096  # a few products of this size take a GPU tens of milliseconds, far longer than the host needs
_STALL_PRODUCTS = 8
_SCRIBBLES = 32  # more than the free blocks that the allocator might prefer


@contextmanager
def held_in_order() -> Iterator[None]:
    """Inside, the device drains at every change of stream."""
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
    def __init__(self, workload: Workload, size: int) -> None:
        self._workload = workload
        self._factor = torch.zeros(size, size, device=workload.trainee.device)
        self._products: dict[Any, Any] = {}

    def stall(self, *ignored: object) -> None:
        """Keeps the current stream busy, without blocking the host."""
        stream = accelerator().current_stream()
        if stream not in self._products:
            self._products[stream] = torch.zeros_like(self._factor)
        for _ in range(_STALL_PRODUCTS):
            self._products[stream].addmm_(self._factor, self._factor)

    @contextmanager
    def slow_reduction(self) -> Iterator[None]:
        """For the refill and the early release."""
        self._workload.after_gradients(self._workload.trainee.params.values(), self._scribble)
        names = ("all_reduce", "reduce")
        with mock.patch.multiple(torch.distributed, **{name: self._after_stall(name) for name in names}):
            yield

    @contextmanager
    def slow_compute(self) -> Iterator[None]:
        """For a reader that does not wait: for a gradient on the second stream, or for the updated weights."""
        for param in self._workload.side_params:
            param.register_hook(self.stall)
        with self._workload.trainee.adapter.inner.register_step_post_hook(self.stall):
            yield

    def _after_stall(self, name: str) -> Any:
        original = getattr(torch.distributed, name)

        def collective(*args: Any, **kwargs: Any) -> Any:
            self.stall()
            return original(*args, **kwargs)

        return collective

    def _scribble(self) -> None:
        """Takes over any gradient's block that has just been released."""
        head = self._workload.trainee.model.head
        like = {"dtype": head.weight.dtype, "device": self._workload.trainee.device}
        taken = [torch.empty(head.in_features * head.out_features, **like) for _ in range(_SCRIBBLES)]
        for tensor in taken:
            tensor.fill_(math.nan)


PRESSURES = {"a slow reduction": Pressure.slow_reduction, "slow compute": Pressure.slow_compute}
