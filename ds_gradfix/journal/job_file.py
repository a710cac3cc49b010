"""The file that one engine of one job appends to.

It takes no lock, which many cluster file systems lack. A file is this job's while it begins with the job's id and is
as long as this process has left it. It is opened for each record, so that it can be moved or deleted at any time.
"""

from __future__ import annotations

import itertools
import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from .format import Record, file_name

_BLOCK = 2**16
_PROCESS_START = time.time()


def as_line(kind: str, content: Mapping[str, Any]) -> bytes:
    return json.dumps({"type": kind, **content}, separators=(",", ":")).encode() + b"\n"


def _head_of(job: str) -> bytes:
    return as_line("start", {"job": job}).removesuffix(b"}\n")


def _look_at(path: Path, job: str) -> tuple[bool, int | None]:
    """Returns whether the file begins as that job's does, and its size, which is None if there is no file."""
    try:
        size, head = path.stat().st_size, _head_of(job)
        if not size:
            return False, 0
        with path.open("rb") as file:
            return file.read(len(head)) == head, size
    except FileNotFoundError:
        return False, None


class JobFile:
    def __init__(self, folder: Path, engine: int, start: Record) -> None:
        self.job, self.path = uuid.uuid4().hex, folder / file_name(engine)
        self._engine, self._start = engine, start
        self._size: int | None = None  # It is None until the file has been claimed.

    def append(self, line: bytes) -> None:
        """Makes one write, so that a kill can tear only the last line. A new file first gets a start record."""
        is_own, size = _look_at(self.path, self.job)
        if self._size is not None and size == 0:  # A log rotation has emptied it, or the disk was full.
            self._size = 0
        elif not (is_own and size == self._size):
            earlier, own_bytes = self.path, self._size if is_own else None
            self._claim()
            if own_bytes:  # Another job has resumed one of this job's checkpoints, and both need the past.
                self._write(_first_lines(earlier, own_bytes))
        self._write([line if self._size else self._start_line() + line])

    def move_into(self, job: str, name: str) -> None:
        """Goes on in that job's file, if it is in this folder, with what has been written so far."""
        target, own = self.path.with_name(name), self.path
        if not (_look_at(target, job)[0] and _look_at(own, self.job) == (True, self._size)):
            return
        records = own.read_bytes().partition(b"\n")[2]
        with target.open("r+b") as file:
            size = _drop_torn_line(file)
        self.job, self.path, self._size = job, target, size
        self._write([self._start_line() + records])
        own.unlink()

    def _start_line(self) -> bytes:
        return as_line("start", {"job": self.job, **self._start})

    def _claim(self) -> None:
        """Takes the first name that is free. Of two jobs that want the same one, only one can create it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        numbered = (self.path.with_name(file_name(self._engine, job)) for job in itertools.count(1))
        self.path, self._size = next(filter(_can_take, itertools.chain([self.path], numbered))), 0

    def _write(self, pieces: Iterable[bytes]) -> None:
        """Writes all of them, or leaves the file as it was."""
        try:
            with self.path.open("ab") as file:
                written = sum(map(file.write, pieces))
            self._size = (self._size or 0) + written
        except BaseException:
            if self.path.is_file():
                os.truncate(self.path, self._size or 0)
            raise


def _first_lines(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while (line := file.readline(size)).endswith(b"\n"):
            size -= len(line)
            yield line


def _can_take(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        # An empty file that is new may be one that another job is about to write to.
        return path.exists() and (status := path.stat()).st_size == 0 and status.st_mtime < _PROCESS_START
    return True


def _drop_torn_line(file: IO[bytes]) -> int:
    """Returns the size that is left."""
    end = size = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - _BLOCK))
        end = start + file.read(end - start).rfind(b"\n") + 1
        if end > start:
            break
    if end < size:
        file.truncate(end)
    return end
