"""Tracks which stream touched which bytes, and when a caching allocator may hand them out again."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...utils.types import Tensor
from .clocks import START, Clocks, Moment, Stream
from .hazards import CONFLICT, REUSE, Hazard, Site, here


class Access(NamedTuple):
    stream: Stream
    begin: int
    end: int
    writes: bool

    def conflicts_with(self, other: Access) -> bool:
        return (self.writes or other.writes) and self.begin < other.end and other.begin < self.end


@dataclass(eq=False)
class Block:
    """The record of one storage. The reference to it is weak, so that its release can be seen."""

    owner: Stream  # The allocator keeps one pool per stream.
    size: int
    storage: weakref.ref
    accesses: dict[Access, tuple[int, Site]] = field(default_factory=dict)  # the latest of each kind
    recorded: set[Stream] = field(default_factory=set)

    def held_until(self) -> Moment:
        """When the block could be reused if it were released now. It waits for the streams given to record_stream."""
        moment = START
        for stream in self.recorded:
            moment = moment.join(stream.moment)
        return moment


class Memory:
    """Follows every storage, and collects in `hazards` the accesses that no wait puts in order."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._blocks: dict[int, Block] = {}
        self._released: dict[Stream, list[tuple[Block, Moment, Site]]] = {}
        self._held: list[tuple[Moment, int]] = []
        self.hazards: dict[Hazard, None] = {}  # an ordered set
        self.peak_held = 0  # bytes that were released, and that record_stream kept from reuse

    def block(self, tensor: Tensor, owner: Stream | None = None) -> Block:
        """Returns the tensor's block. One without a known owner was made earlier, on the default stream."""
        storage = tensor.untyped_storage()
        key = storage._cdata
        if key not in self._blocks:
            reference = weakref.ref(storage, lambda _: self._release(key))
            self._blocks[key] = Block(owner or self._clocks.default, storage.nbytes(), reference)
        return self._blocks[key]

    def touch(self, tensors: Iterable[Tensor], stream: Stream, site: Site, writes: bool) -> None:
        """Records the accesses of the kernel that was last launched on the stream."""
        now = stream.moment
        for tensor in tensors:
            if tensor.numel():
                block, access = self.block(tensor), Access(stream, *_byte_range(tensor), writes)
                for earlier, (tick, earlier_site) in block.accesses.items():
                    if not now.follows(earlier.stream, tick) and earlier.conflicts_with(access):
                        self.hazards[Hazard(CONFLICT, earlier_site, site)] = None
                block.accesses[access] = now.ticks[stream], site

    def allocate(self, tensors: Iterable[Tensor], stream: Stream) -> None:
        """Any block that has gone back to this stream's pool may be the one that is handed out."""
        now = stream.moment.join(self._clocks.host)
        for block, held_until, release in self._released.pop(stream, ()):
            reused_at = now.join(held_until)
            for access, (tick, site) in block.accesses.items():
                if not reused_at.follows(access.stream, tick):
                    self.hazards[Hazard(REUSE, site, release)] = None
        for tensor in tensors:
            self.block(tensor, stream)

    def _release(self, key: int) -> None:
        block = self._blocks.pop(key)
        if all(access.stream is block.owner for access in block.accesses):
            return
        held_until = block.held_until()
        release = here("release", block.owner.name)
        self._released.setdefault(block.owner, []).append((block, held_until, release))
        if any(not stream.internal and stream is not block.owner for stream in block.recorded):
            held = [*self._held, (held_until, block.size)]
            self._held = [each for each in held if not self._clocks.has_finished(each[0])]
            self.peak_held = max(self.peak_held, sum(size for _, size in self._held))


def _byte_range(tensor: Tensor) -> tuple[int, int]:
    """The bytes from the first element to the last, with any gaps between them."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return first * tensor.element_size(), (last + 1) * tensor.element_size()
