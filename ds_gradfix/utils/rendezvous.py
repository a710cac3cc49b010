"""Finds out whether all ranks are in the same call, where a script may also make it on some of them alone.

A collective would hang in that case, so this goes through the c10d store. Each call is a round. A rank joins the
first round that is undecided, and leaves it only once it is decided. "Together" is decided only by the last of all
ranks to finish, so every rank is then still there.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .lazy import torch

PATIENCE_SECONDS = 5.0  # for the other ranks to begin the call
_BRIEF_SECONDS = 0.2  # once ranks have been seen to act alone
_LONGEST_SECONDS = 1800.0  # for a rank that has begun to finish
_TOGETHER, _APART, _ABANDONED = "together", "apart", "abandoned"

_first_unseen = 0


def default_store() -> Any:
    """None before the process group exists, and under MPI."""
    if not torch.distributed.is_initialized() or torch.distributed.get_backend() == "mpi":
        return None
    return torch.distributed.distributed_c10d._get_default_store()


@contextmanager
def among(ranks: int, request: str) -> Iterator[Callable[[str], bool]]:
    """Around the call. At its end, the function that this yields says whether all have finished with that subject."""
    if ranks == 1 or ranks != torch.distributed.get_world_size() or default_store() is None:
        yield lambda subject: ranks == 1
        return
    this_round = _Round(request)
    try:
        yield this_round.finish
    finally:
        this_round.abandon()  # This changes nothing once it is decided.


class _Round:
    def __init__(self, request: str) -> None:
        self._store, self._ranks = default_store(), torch.distributed.get_world_size()
        self._number = _first_undecided(self._store)
        self._begun = f"begun {_digest(request)}"
        self._count("begun")
        self._count(self._begun)

    def finish(self, subject: str) -> bool:
        """Every rank in the round gets the same answer."""
        if self._count(_digest(subject)) == self._ranks:
            self._decide(_TOGETHER)
        if self._count("finished") == self._ranks:
            self._decide(_APART)
        is_usual = _decision(self._store, self._number - 1) != _APART
        self._wait(PATIENCE_SECONDS if is_usual else _BRIEF_SECONDS)
        if self._count(self._begun, 0) == self._ranks:
            self._wait(_LONGEST_SECONDS)
        return self._decide(_APART) == _TOGETHER

    def abandon(self) -> None:
        self._decide(_ABANDONED)

    def _count(self, name: str, more: int = 1) -> int:
        return int(self._store.add(_key(self._number, name), more))

    def _decide(self, proposal: str) -> str:
        return _decision(self._store, self._number, proposal)

    def _wait(self, seconds: float) -> None:
        deadline, pause = time.monotonic() + seconds, 0.002
        while not _decision(self._store, self._number) and time.monotonic() < deadline:
            time.sleep(pause := min(1.5 * pause, 0.2))


def abandon_round_of_earlier_job() -> None:
    """A restarted job may get the same store, with the counts of ranks that died in a round."""
    if (store := default_store()) is not None and store.add(_key(number := _first_undecided(store), "begun"), 0):
        _decision(store, number, _ABANDONED)


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()


def _key(number: int, name: str) -> str:
    return f"ds_gradfix/round/{number}/{name}"


def _decision(store: Any, number: int, proposal: str = "") -> str:
    """The first proposal holds. Empty while there is none."""
    return str(store.compare_set(_key(number, "decision"), "", proposal).decode())


def _first_undecided(store: Any) -> int:
    global _first_unseen
    while _decision(store, _first_unseen):
        _first_unseen += 1
    return _first_unseen
