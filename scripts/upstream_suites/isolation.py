"""Runs one test in a process group of its own, and ends everything that the test has started."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

Answer = TypeVar("Answer")


def in_own_process_group(work: Callable[[], Answer], seconds: float) -> Answer:
    """Raises TimeoutError if the work overruns, and EOFError if its process dies."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    leader = context.Process(target=_lead, args=(work, theirs, ours))
    leader.start()
    assert leader.pid is not None
    try:
        os.setpgid(leader.pid, leader.pid)
        theirs.close()
        ours.send("the group exists")
        if not ours.poll(seconds):
            raise TimeoutError(f"no result after {seconds:g} s")
        return ours.recv()
    finally:
        # The leader has not been waited for, so no other group can have its number.
        os.killpg(leader.pid, signal.SIGKILL)
        leader.join()
        ours.close()


def _lead(work: Callable[[], object], pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()
    pipe.recv()
    try:
        pipe.send(work())
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # The parent may have been killed before it could do this.
