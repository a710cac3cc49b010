"""Updates that have been put off, and how the ranks agree on when to make them.

One rank alone may ask for an update, as by reading the norm, while the others go on to a collective of the script's.
So while an update waits, both paths begin with the same vote, and all ranks make the update that any has asked for.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..utils.lazy import torch
from ..utils.types import ProcessGroup

Update = Callable[[], object]

# torch.distributed's functions end in these methods of a group, under whatever name the script has imported them.
_COLLECTIVES = (
    *("allgather", "allreduce", "alltoall", "barrier", "broadcast", "gather", "reduce", "scatter"),
    *("all_gather", "all_reduce", "all_to_all", "monitored_barrier"),
)
_BETWEEN_TWO = ("send", "recv")

_waiting: list[tuple[Update, Any]] = []  # Each has its engine. The order is the same on every rank.
_watch = ExitStack()
_thread = threading.local()


def put_off(update: Update, raw_engine: Any) -> None:
    """All ranks must call this together. The engine is kept alive, so that no rank loses it before another."""
    if not _waiting:
        group_class = torch.distributed.ProcessGroup
        for name, method in list(vars(group_class).items()):
            if name.lstrip("_").startswith((*_COLLECTIVES, *_BETWEEN_TWO)):
                setattr(group_class, name, _after_vote(name, getattr(group_class, name)))
                _watch.callback(setattr, group_class, name, method)
    _waiting.append((update, raw_engine))
    _thread.is_watched = True


def _after_vote(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def collective(group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_watched", False):
            if group.size() == torch.distributed.get_world_size() and not name.startswith(_BETWEEN_TWO):
                vote()
            elif group.size() > 1:  # The other ranks may never come here, so only the updates can bring all together.
                take_all()
        return method(group, *args, **kwargs)

    return collective


@contextmanager
def unwatched() -> Iterator[None]:
    """The collectives in this block need no vote."""
    before, _thread.is_watched = getattr(_thread, "is_watched", False), False
    try:
        yield
    finally:
        _thread.is_watched = before or _thread.is_watched


def take_all() -> None:
    while _waiting:
        vote(_waiting[0][0])


def take_all_if_watched() -> None:
    if _waiting and getattr(_thread, "is_watched", False):
        take_all()


def _position(update: Update | None) -> int:
    return next((index for index, (each, _) in enumerate(_waiting) if each is update), -1)


def vote(wanted: Update | None = None) -> None:
    """Makes the updates that the ranks ask for, until `wanted` is made, or without it until no rank asks for one."""
    while _waiting and (wanted is None or _position(wanted) >= 0):
        with unwatched():
            choice = torch.tensor([_position(wanted)], device=_waiting[0][1].device)
            torch.distributed.all_reduce(choice, torch.distributed.ReduceOp.MAX)
            if (index := int(choice)) < 0:
                return
            update, _ = _waiting.pop(index)
            if not _waiting:
                _watch.close()
            update()
