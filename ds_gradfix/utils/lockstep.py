"""Finds out, before a collective, that the ranks are about to make different ones.

Each rank numbers the collectives that it makes. While they are as expected, nothing is sent. A rank that comes to an
unexpected one asks the others through the c10d store, and waits. A rank that has gone on into its own collective is
stuck there, so a thread answers for it. A rank that is merely slow answers when it arrives.
"""

from __future__ import annotations

import json
import logging
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..errors import GradfixError
from ..interrupts import reraise_if_from_script
from ..messages import say
from .lazy import torch
from .rendezvous import default_store, job_number

Event = tuple[int, ...]  # It describes a collective. Numbers have the same hash in every process.
Account = dict[str, Any]  # It is what a rank tells the others when it differs, and must fit into JSON.

LISTENING_SECONDS = 1.0  # The thread looks for a question this often, while its rank makes no progress.
PATIENCE_SECONDS = 600.0  # A rank that gets no answer for this long goes on as stock would, and asks no more.
_FAREWELL_SECONDS = 5.0  # The store may end with this rank, so the others get this long to read the error.
_MOST_EXPECTED, _MOST_AHEAD = 100_000, 4096
_AGREED, _ENDED = "agreed", "ended"

_made: Counter[tuple[int, ...]] = Counter()


class Lockstep:
    """One sequence of collectives, which all of `ranks` must make alike. Every rank makes its Locksteps in one order.

    `describe` adds to this rank's account of an event, and `explain` turns two ranks' accounts into the error's text.
    """

    def __init__(
        self, ranks: Sequence[int], describe: Callable[[Event], Account], explain: Callable[[Account, Account], str]
    ) -> None:
        self._describe, self._explain, self._size = describe, explain, len(ranks)
        self._rank, self._error = torch.distributed.get_rank(), ""
        self._count, self._listeners, self._in_step = 0, 0, threading.Event()
        self._events: deque[tuple[int, Event]] = deque(maxlen=_MOST_AHEAD)  # A device lets the host run ahead.
        self._expected: dict[Hashable, int] = {}
        self._voted: deque[int] = deque(maxlen=_MOST_AHEAD)
        self._lock = threading.Lock()
        store = default_store()
        self._is_on = store is not None and len(ranks) > 1
        if store is not None and self._is_on:
            group = tuple(ranks)
            _made[group] += 1
            job = job_number(store, ranks)
            self._store = torch.distributed.PrefixStore(f"ds_gradfix/{job}/{hash(group)}/{_made[group]}", store)
            ended = threading.Event()
            thread = threading.Thread(target=_listen, args=(weakref.ref(self), ended), name="ds_gradfix", daemon=True)
            thread.start()
            weakref.finalize(self, _end, thread, ended, self._in_step, self._store if self._rank == 0 else None)

    def note(self, event: Event) -> None:
        """Counts a collective without checking it."""
        self._count += 1
        self._events.append((self._count, event))

    def check(self, event: Event, situation: Hashable) -> None:
        """Counts a collective, and raises if another rank makes a different one.

        It is expected if it was the last to be made in this situation, which the ranks must tell alike.
        """
        self.note(event)
        if self._error:
            raise GradfixError(self._error)
        self._in_step.set()
        if self._is_on and self._expected.get(situation) != hash(event):
            self._ask(self._count, event)
            if len(self._expected) == _MOST_EXPECTED:
                self._expected.clear()
            self._expected[situation] = hash(event)

    def rest(self) -> None:
        """Call it after a step. The thread then leaves the store alone, whose host may end before this rank does."""
        self._in_step.clear()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Answers meanwhile, also outside a step. If a rank has gone with our error, this one raises it too."""
        self._listeners += 1
        try:
            yield
        except RuntimeError as error:
            reraise_if_from_script(error)
            if self._error and not isinstance(error, GradfixError):
                raise GradfixError(self._error) from error
            raise
        finally:
            self._listeners -= 1

    def _read(self, key: str, proposal: str = "") -> str:
        """Returns the first value that any rank has proposed, or "" until then."""
        return self._store.compare_set(key, "", proposal).decode()

    def _account(self, event: Event) -> Account:
        return {"rank": self._rank, "digest": hash(event), **self._describe(event)}

    def _vote(self, number: int, event: Event) -> None:
        with self._lock:
            if number in self._voted:
                return
            earlier = self._voted[-1] if self._voted else number
            self._voted.append(number)
        if self._read(f"{number}/first", str(hash(event))) != str(hash(event)):
            self._read(f"{number}/verdict", json.dumps(self._account(event)))
        elif self._store.add(f"{number}/votes", 1) == self._size:
            self._read(f"{number}/verdict", _AGREED)
            for name in ("first", "votes", "verdict") if earlier < number else ():
                self._store.delete_key(f"{earlier}/{name}")  # Every rank has got past it.

    def _ask(self, number: int, event: Event) -> None:
        self._vote(number, event)
        start = time.monotonic()
        while (verdict := self._read(f"{number}/verdict")) != _AGREED:
            if verdict:
                other = json.loads(verdict)
                text = "" if other["digest"] == hash(event) else self._explain(self._account(event), other)
                self._hear(self._read("error", text))
            if self._error:
                deadline = time.monotonic() + _FAREWELL_SECONDS
                while self._store.add("heard", 0) < self._size and time.monotonic() < deadline:
                    time.sleep(0.05)
                raise GradfixError(self._error)
            waited = time.monotonic() - start
            if waited > PATIENCE_SECONDS:
                self._is_on = False
                return
            if waited > LISTENING_SECONDS / 4:
                self._store.set("question", str(number))
            time.sleep(min(5e-5 + waited / 8, LISTENING_SECONDS / 2))

    def _hear(self, error: str) -> bool:
        with self._lock:
            if self._error or not error:
                return False
            self._error = error
        self.rest()
        self._store.add("heard", 1)
        return True

    def _answer(self) -> None:
        question = self._read("question")
        if question == _ENDED:
            return self.rest()
        if (event := dict(self._events.copy()).get(number := int(question or 0))) is not None:
            self._vote(number, event)
        if self._hear(error := self._read("error")):
            say(logging.ERROR, error)  # This rank may never come back from its collective.


def _listen(reference: weakref.ref[Lockstep], ended: threading.Event) -> None:
    count = 0
    while not ended.wait(LISTENING_SECONDS) and (lockstep := reference()) is not None and not lockstep._error:
        if (lockstep._in_step.is_set() or lockstep._listeners) and lockstep._count == count:
            try:
                lockstep._answer()
            except RuntimeError as error:  # The store has gone with its host.
                reraise_if_from_script(error)
                return
        count = lockstep._count
        del lockstep


def _end(
    thread: threading.Thread, ended: threading.Event, in_step: threading.Event, hosted: torch.distributed.Store | None
) -> None:
    """A thread that is inside torch when the interpreter exits would abort the process."""
    ended.set()
    if thread is not threading.current_thread():
        thread.join(_FAREWELL_SECONDS)
    if hosted is not None and in_step.is_set():
        # The other ranks are still listening, and torch prints a stack trace if their store has gone.
        hosted.set("question", _ENDED)
        time.sleep(2.5 * LISTENING_SECONDS)
