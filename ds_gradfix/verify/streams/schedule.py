"""Executes a legal bad schedule: some streams run as late as their waits allow, and the others run at once."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from .clocks import Moment, Stream
from .memory import Block

_NAN_BYTE = 0xFF  # Repeated, it is a NaN in every floating-point type.


class _View:
    """Stands in for a tensor in the queue. It does not count as a user of the storage, and ignores `.data =`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage, self._dtype = tensor.untyped_storage(), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self) -> torch.Tensor:
        return torch.empty(0, dtype=self._dtype).set_(self.storage, *self._layout)


class _Task(NamedTuple):
    stream: Stream
    end: Moment
    work: Callable[..., object]
    arguments: Any
    blocks: list[Block]


class StreamSchedule:
    """Queues the kernels of the streams named in `late`. With none, everything runs in the host's order."""

    def __init__(self, late: Collection[str]) -> None:
        self._late = late
        self._queue: list[_Task] = []

    def delays(self, stream: Stream) -> bool:
        # Collectives run late too. One that ran at once would force the late stream to catch up.
        return bool(self._late) and (stream.internal or stream.name in self._late)

    def defer(self, stream: Stream, work: Callable[..., object], arguments: tuple, blocks: list[Block]) -> None:
        """Queues the kernel that was last launched on the stream."""
        self._queue.append(_Task(stream, stream.moment, work, tree_map_only(torch.Tensor, _View, arguments), blocks))

    def run_until(self, moment: Moment) -> None:
        due, waiting = [], []
        collective_is_due = False
        for task in reversed(self._queue):
            # Collectives keep their order even across groups, or ranks that run them at different times would hang.
            if moment.follows(task.stream, task.end.ticks[task.stream]) or (collective_is_due and task.stream.internal):
                collective_is_due |= task.stream.internal
                moment = moment.join(task.end)
                due.append(task)
            else:
                waiting.append(task)
        self._queue = waiting[::-1]
        with torch.no_grad():
            for task in reversed(due):
                task.work(*tree_map_only(_View, _View.tensor, task.arguments))

    def reuse_released(self, stream: Stream) -> None:
        """Plays an allocation on the stream: it fills each released block with NaN that a queued kernel needs."""
        wanted = {
            block: None
            for task in self._queue
            if task.stream is not stream
            for block in task.blocks
            if block.owner is stream and task.stream not in block.recorded
        }
        for block in wanted:
            storage = block.storage()
            if storage is not None and torch._C._storage_Use_Count(storage._cdata) == 1:  # Only the queue has it.
                end = stream.launch().join(block.held_until())
                self._queue.append(_Task(stream, end, storage.fill_, (_NAN_BYTE,), []))
