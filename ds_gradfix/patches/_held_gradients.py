"""Keeps ZeRO-1/2's gradients that wait for their turn, and those that must survive a parameter's next gradient."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..compat.optimizers import streams
from ..compat.optimizers.zero12 import Zero12Adapter
from ..utils.lazy import accelerator
from ..utils.types import Tensor

if TYPE_CHECKING:
    from torch import Stream

MOST_BYTES = 2**26  # Waiting gradients may take up this much of the device.


class WaitingGradients:
    """A gradient waits in its parameter, where a script's hook can still see it. Above MOST_BYTES, some go to the host.

    ZeRO-1 holds all gradients anyway, so there they cost nothing.
    """

    def __init__(self, adapter: Zero12Adapter) -> None:
        self._adapter = adapter
        self._on_device: dict[Tensor, Stream | None] = {}  # The value is the stream that has made the gradient.
        self.on_host: dict[Tensor, Tensor] = {}
        self._bytes = 0

    @property
    def are_too_many(self) -> bool:
        return self._bytes > MOST_BYTES and self._adapter.frees_gradients

    def add(self, param: Tensor) -> None:
        if param not in self._on_device:
            self._bytes += param.numel() * param.element_size()
        self._on_device[param] = accelerator().current_stream() if streams.streams_need_ordering() else None

    def make_room(self, newest: Tensor) -> None:
        """Moves those that came last, since their turns come last too. The script may have a hook on the newest."""
        for param in reversed(list(self._on_device)):
            if not self.are_too_many:
                return
            if param is not newest:
                self._stop_waiting(param)
                if (gradient := self._adapter.take_gradient(param)) is not None:
                    moved = gradient.to("cpu")
                    self.on_host[param] = self.on_host[param].add_(moved) if param in self.on_host else moved

    def make_ready(self, param: Tensor) -> None:
        """Afterwards, the parameter holds all of its gradient, ready for the current stream."""
        if param in self._on_device:
            self._stop_waiting(param)
        if param in self.on_host:
            moved, newer = self.on_host.pop(param).to(param.device), self._adapter.gradient_of(param)
            self._adapter.put_gradient(param, moved if newer is None else newer.add_(moved))

    def _stop_waiting(self, param: Tensor) -> None:
        self._bytes -= param.numel() * param.element_size()
        producer, gradient = self._on_device.pop(param), self._adapter.gradient_of(param)
        if producer is not None and gradient is not None and producer != (stream := accelerator().current_stream()):
            stream.wait_stream(producer)
            gradient.record_stream(stream)


class ReducedGradients(dict[Tensor, Tensor]):
    """ZeRO leaves a reduced gradient in its parameter, where autograd would add an unreduced one to it."""

    @contextmanager
    def collecting(self, adapter: Zero12Adapter, params: Iterable[Tensor]) -> Iterator[None]:
        """Wraps a bucket's reduction. It takes the results out of their parameters, and adds them to earlier ones."""
        stream = streams.reduction_stream(adapter) if streams.streams_need_ordering() else None
        yield
        unwanted = adapter.cancel_deferred_clearing()
        for param in params:
            if (gradient := adapter.take_gradient(param)) is None:
                continue
            if stream is not None:
                gradient.record_stream(stream)
            if param not in self and param not in unwanted:
                self[param] = gradient
            elif param in self and adapter.keeps_reduced_gradient(param):
                with streams.running_on(stream):
                    self[param].add_(gradient)

    def put_back(self, adapter: Zero12Adapter) -> None:
        while self:
            adapter.put_gradient(*self.popitem())
