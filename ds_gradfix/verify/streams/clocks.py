"""Models streams and events as vector clocks, which tell what is sure to have finished, and how early."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from .hazards import Site, here


class Moment(NamedTuple):
    ticks: Mapping[Stream, int]  # how many kernels of each stream lie before it
    time: float  # the length of the longest chain of kernels before it

    def join(self, other: Moment) -> Moment:
        later = {stream: tick for stream, tick in other.ticks.items() if not self.follows(stream, tick)}
        return Moment({**self.ticks, **later}, max(self.time, other.time))

    def follows(self, stream: Stream, tick: int) -> bool:
        return self.ticks.get(stream, 0) >= tick


START = Moment({}, 0.0)


class Stream:
    def __init__(self, clocks: Clocks, name: str, internal: bool = False) -> None:
        self.clocks, self.name, self.moment = clocks, name, START
        self.internal = internal  # It belongs to a process group.
        clocks.streams.append(self)

    def launch(self, cost: float = 0.0, not_before: float = 0.0) -> Moment:
        """Queues one kernel, and returns the moment of its end."""
        ticks, time = self.moment.join(self.clocks.host)
        self.moment = Moment({**ticks, self: ticks.get(self, 0) + 1}, max(time, not_before) + cost)
        return self.moment

    def wait_stream(self, other: Stream) -> None:
        self.moment = self.moment.join(other.moment)

    def wait_event(self, event: Event) -> None:
        self.moment = self.moment.join(event.moment)

    def synchronize(self) -> None:
        self.clocks.block_host(self.moment)


class Event:
    def __init__(self, clocks: Clocks, enable_timing: bool = False) -> None:
        self.clocks, self.moment = clocks, START

    def record(self, stream: Stream | None = None) -> None:
        self.moment = (stream or self.clocks.current).moment

    def wait(self, stream: Stream | None = None) -> None:
        (stream or self.clocks.current).wait_event(self)

    def synchronize(self) -> None:
        self.clocks.block_host(self.moment)

    def query(self) -> bool:
        """Assumes that the device is as far behind as it may be."""
        return self.clocks.has_finished(self.moment)

    def elapsed_time(self, end: Event) -> float:
        return end.moment.time - self.moment.time


class Clocks:
    """All streams of a device, and the host. It calls `catch_up` whenever the host has waited for the device."""

    def __init__(self, catch_up: Callable[[Moment], None]) -> None:
        self._catch_up = catch_up
        self.streams: list[Stream] = []
        self.default = self.current = Stream(self, "default")
        self.host = START  # what the host has seen finish
        self.host_syncs: list[Site] = []

    def new_stream(self) -> Stream:
        return Stream(self, f"side {sum(not stream.internal for stream in self.streams)}")

    @contextmanager
    def use(self, stream: Stream | None) -> Iterator[None]:
        before, self.current = self.current, stream or self.current
        try:
            yield
        finally:
            self.current = before

    def end(self) -> Moment:
        """The moment at which everything that has been queued has finished."""
        moment = self.host
        for stream in self.streams:
            moment = moment.join(stream.moment)
        return moment

    def has_finished(self, moment: Moment) -> bool:
        return all(self.host.follows(stream, tick) for stream, tick in moment.ticks.items())

    def block_host(self, until: Moment) -> None:
        self.host = self.host.join(until)
        self.host_syncs.append(here("host sync", self.current.name))
        self._catch_up(self.host)

    def synchronize(self, device_index: int | None = None) -> None:
        self.block_host(self.end())
