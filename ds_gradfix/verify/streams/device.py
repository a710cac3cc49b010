"""The modelled device. Every kernel passes through here to be checked, timed, and run now or later."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from ...utils.types import Tensor
from .clocks import Clocks, Moment, Stream
from .hazards import here
from .memory import Memory
from .schedule import StreamSchedule


class Device:
    def __init__(self, late: Collection[str] = ()) -> None:
        self.schedule = StreamSchedule(late)
        self.clocks = Clocks(self.catch_up)
        self.memory = Memory(self.clocks)
        self.watching = False
        self.compute = self.communication = 0.0  # total cost so far
        self.collectives_on_side_streams = 0
        self._link_free_at = 0.0  # Process groups share one network link, so their collectives never overlap.

    @contextmanager
    def watch(self, on: bool = True) -> Iterator[None]:
        """Turns the following of kernels on or off. It is off for the checker's own work on tensors."""
        before, self.watching = self.watching, on
        try:
            yield
        finally:
            self.watching = before

    def catch_up(self, moment: Moment) -> None:
        with self.watch(False):
            self.schedule.run_until(moment)

    def launch(
        self, name: str, stream: Stream, reads: Sequence[Tensor], writes: Sequence[Tensor], cost: float = 0
    ) -> None:
        """Accounts for one kernel. The caller runs it, or defers it."""
        if stream.internal:
            self._link_free_at = stream.launch(cost, not_before=self._link_free_at).time
            self.communication += cost
        else:
            stream.launch(cost)
            self.compute += cost
        site = here(name, stream.name)
        self.memory.touch(reads, stream, site, writes=False)
        self.memory.touch(writes, stream, site, writes=True)

    def defer(self, stream: Stream, work: Callable[..., object], arguments: tuple, tensors: Sequence[Tensor]) -> None:
        self.schedule.defer(stream, work, arguments, [self.memory.block(tensor) for tensor in tensors])

    def record_stream(self, tensor: Tensor, stream: Stream) -> None:
        self.memory.block(tensor).recorded.add(stream)

    def read_on_host(self, name: str, tensors: Sequence[Tensor]) -> None:
        if self.watching:
            self.launch(name, self.clocks.current, tensors, ())
            self.clocks.current.synchronize()

    @contextmanager
    def measure_overlap(self, results: list[float]) -> Iterator[None]:
        """Appends the share of the shorter of compute and communication that hides behind the other."""
        before = self.compute, self.communication, self.clocks.end().time
        yield
        after = self.compute, self.communication, self.clocks.end().time
        compute, communication, critical_path = (end - start for start, end in zip(before, after))
        if compute and communication:
            results.append((compute + communication - critical_path) / min(compute, communication))
