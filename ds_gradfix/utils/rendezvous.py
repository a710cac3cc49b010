"""Finds out whether all ranks are in the same call, where a script may also make it on some of them alone.

A collective would hang in that case, so this goes through the c10d store. Each call is a round. A rank joins the
first round that is undecided, and leaves it only once it is decided. "Together" is decided only by the last of all
ranks to finish, so every rank is then still there.
"""

from __future__ import annotations

import functools
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from .lazy import torch

PATIENCE_SECONDS = 5.0  # A rank waits this long for the others to begin the call.
_BRIEF_SECONDS = 0.2  # It waits only this long if the ranks were apart in the round before.
_LONGEST_SECONDS = 1800.0  # Once all have begun, it waits this long for them to finish.
_TOGETHER, _APART, _ABANDONED = "together", "apart", "abandoned"

_first_unseen = 0


def default_store() -> torch.distributed.Store | None:
    """Returns None before the process group exists, and under MPI."""
    if not torch.distributed.is_initialized() or torch.distributed.get_backend() == "mpi":
        return None
    return torch.distributed.distributed_c10d._get_default_store()


@contextmanager
def join_round(ranks: int, request: str) -> Iterator[Callable[[str], bool]]:
    """Joins a round for the length of the block. `request` describes the call.

    It yields a function to call at the block's end, which says whether all ranks have finished with the same subject.
    """
    if ranks == 1 or ranks != torch.distributed.get_world_size() or default_store() is None:
        yield lambda subject: ranks == 1
        return
    this_round = _Round(request)
    try:
        yield this_round.finish
    finally:
        this_round.settle(_ABANDONED)  # This changes nothing once it is decided.


class _Round:
    def __init__(self, request: str) -> None:
        store = default_store()
        assert store is not None
        self._store, self._ranks = store, torch.distributed.get_world_size()
        self._number = _first_undecided(self._store)
        self._begun = f"begun {_digest(request)}"
        self._count("begun")
        self._count(self._begun)

    def finish(self, subject: str) -> bool:
        """Every rank in the round gets the same answer."""
        if self._count(_digest(subject)) == self._ranks:
            self.settle(_TOGETHER)
        if self._count("finished") == self._ranks:
            self.settle(_APART)
        is_usual = _decision(self._store, self._number - 1) != _APART
        self._wait(PATIENCE_SECONDS if is_usual else _BRIEF_SECONDS)
        if self._count(self._begun, 0) == self._ranks:
            self._wait(_LONGEST_SECONDS)
        return self.settle(_APART) == _TOGETHER

    def _count(self, name: str, more: int = 1) -> int:
        return self._store.add(_key(self._number, name), more)

    def settle(self, proposal: str) -> str:
        return _decision(self._store, self._number, proposal)

    def _wait(self, seconds: float) -> None:
        deadline, pause = time.monotonic() + seconds, 0.002
        while not _decision(self._store, self._number) and time.monotonic() < deadline:
            time.sleep(pause := min(1.5 * pause, 0.2))


@functools.cache
def count_this_job() -> None:
    """Call it ahead of a collective. A restarted job may get the store of the last, and must not read its answers."""
    if (store := default_store()) is not None:
        store.add(f"ds_gradfix/jobs/{torch.distributed.get_rank()}", 1)


def job_number(store: torch.distributed.Store, ranks: Sequence[int]) -> int:
    """Returns the first rank's count of jobs, so that all of `ranks` put the same number into their keys."""
    return store.add(f"ds_gradfix/jobs/{ranks[0]}", 0)


def abandon_round_of_earlier_job() -> None:
    """A restarted job may get the same store, with the counts of ranks that died in a round."""
    if (store := default_store()) is not None and store.add(_key(number := _first_undecided(store), "begun"), 0):
        _decision(store, number, _ABANDONED)


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()


def _key(number: int, name: str) -> str:
    return f"ds_gradfix/round/{number}/{name}"


def _decision(store: torch.distributed.Store, number: int, proposal: str = "") -> str:
    """Returns the round's decision, which is the first proposal that any rank has made, or "" until then."""
    return store.compare_set(_key(number, "decision"), "", proposal).decode()


def _first_undecided(store: torch.distributed.Store) -> int:
    global _first_unseen
    while _decision(store, _first_unseen):
        _first_unseen += 1
    return _first_unseen
