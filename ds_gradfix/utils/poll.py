"""Finds out whether all ranks want a collective, at no cost to a rank that does not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from .rendezvous import default_store, job_number

_polls: Counter[tuple[str, tuple[int, ...]]] = Counter()


class Poll:
    """Every rank calls vote() ahead of a collective that it makes anyway, and is_unanimous() once that has ended.

    Only a vote in favour goes to the c10d store. The outcome is decided once: by the last of all votes, or else by the
    first rank that asks. So the ranks agree on it even if one asks too early.
    """

    def __init__(self, topic: str, ranks: Sequence[int]) -> None:
        self._topic, self._ranks, self._store = topic, tuple(ranks), default_store()
        self._prefix = self._key = self._to_delete = ""
        self._is_in_favour = False

    def vote(self, in_favour: bool) -> None:
        ranks, store, self._is_in_favour = self._ranks, self._store, in_favour
        _polls[self._topic, ranks] += 1
        if not in_favour or len(ranks) == 1 or store is None:
            return
        # A restarted job may get the store of the last, and must not count its votes.
        self._prefix = self._prefix or f"ds_gradfix/poll/{job_number(store, ranks)}/{hash(ranks)}"
        self._key = f"{self._prefix}/{self._topic}/{_polls[self._topic, ranks]}"
        votes = store.add(self._key, 1)
        if votes == len(ranks):
            store.compare_set(f"{self._key}/outcome", "", "yes")
        if votes == 1:
            for key in (self._to_delete, f"{self._to_delete}/outcome") if self._to_delete else ():
                store.delete_key(key)
            self._to_delete = self._key

    def is_unanimous(self) -> bool:
        if not self._is_in_favour or len(self._ranks) == 1:
            return self._is_in_favour
        return self._store is not None and self._store.compare_set(f"{self._key}/outcome", "", "no") == b"yes"
