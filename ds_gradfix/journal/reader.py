"""Finds a journal's files, and streams their records. Where a job went back to a step, only what it did last counts."""

from __future__ import annotations

import functools
import itertools
import re
import stat
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import GradfixError
from ..run_info import name_stage
from ..terminal import inert
from .format import FILE_NAME, MAX_LINE_BYTES, Record, file_name
from .jobs import Job, JobFinder
from .records import FIELDS, BadLine, NotJson, parse

# The writer begins most lines like this, and the first pass needs no more of them.
_TYPE_AND_STEP = re.compile(rb'\{"type":"(step|resume|layers|fingerprints|audit|warning)","step":([0-9]{1,15})[,}]')
_SHOWN_OF_PATH = 300


class JournalError(GradfixError):
    """Its text names the file, and the line if there is one."""

    def __init__(self, message: str) -> None:
        super().__init__(inert(message))


def _unreadable(place: object, error: OSError | ValueError) -> JournalError:
    name = str(place) if len(str(place)) <= _SHOWN_OF_PATH else f"{str(place)[:_SHOWN_OF_PATH]}..."
    if isinstance(error, FileNotFoundError):
        return JournalError(f"{name} does not exist. Give the folder that the run had as its journal setting.")
    return JournalError(f"{name} cannot be read ({getattr(error, 'strerror', None) or error}).")


def journals_in(place: str) -> list[Journal]:
    """Sorts them by engine, and then by job. `place` is a journal's folder, or one of its files."""
    path = Path(place)
    try:
        is_folder = stat.S_ISDIR(path.stat().st_mode)
        names = [FILE_NAME.fullmatch(each.name) for each in path.iterdir()] if is_folder else []
    except (OSError, ValueError) as error:
        raise _unreadable(place, error) from None
    files = sorted((int(name[1]), int(name[2] or 1), path / name[0]) for name in names if name)
    if is_folder and not files:
        raise JournalError(f"{place} has no {file_name(1)}. Run with DS_GRADFIX=1 and DS_GRADFIX_JOURNAL={place}.")
    journals = [Journal(file, engine) for engine, _, file in files] or [Journal(path)]
    if not any(journal.jobs for journal in journals):
        raise JournalError(f"{journals[0].path} is empty.")
    return [journal for journal in journals if journal.jobs]


class Journal:
    """One file. A first pass finds its jobs, and each iteration is another pass."""

    def __init__(self, path: Path, engine: int = 1) -> None:
        self.path, self.engine = path, engine
        self.is_torn = False  # A kill has cut its last line short.
        self.repeated_steps: Counter[int] = Counter()  # Reading counts each job's steps that a resume replaced.
        self._line_count = 0  # A running job may write more between the passes.
        finder, first_kind = JobFinder(), None
        for number, line in self._lines():
            if head := _TYPE_AND_STEP.match(line):
                record: Record = {"type": head[1].decode(), "step": int(head[2])}
            else:
                record = self._parse(number, line)
            if record["type"] == "step":
                finder.see_step(number, record["step"])
            elif record["type"] == "resume":
                finder.see_resume(number, record["step"])
            elif record["type"] == "start":
                finder.see_start(number, line, record)
            if first_kind is None and record["type"] in FIELDS:
                first_kind = record["type"]
            self._line_count = number
        if self._line_count and first_kind is None:
            raise JournalError(f"{path} has no record of a journal.")
        self.jobs = finder.jobs(first_kind == "start") if first_kind else []
        self._stretches = finder.stretches

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        """Yields each record that counts, with the number of its job."""
        self.repeated_steps.clear()
        stretches, index = self._stretches, 0
        for number, line in self._lines(self._line_count):
            while index + 1 < len(stretches) and stretches[index + 1][0] <= number:
                index += 1
            part, record = stretches[index][1], self._parse(number, line)
            if record["type"] not in FIELDS or record["type"] == "start" or not part.job:
                continue
            if record["type"] == "resume" or record["step"] < part.end:
                yield part.job, record
            elif record["type"] == "step":
                self.repeated_steps[part.job] += 1

    def _lines(self, most: int | None = None) -> Iterator[tuple[int, bytes]]:
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):  # Opening a pipe would wait for a writer.
                raise JournalError(f"{self.path} is not a regular file. A journal is read twice, so save it first.")
            with self.path.open("rb") as file:
                lines = iter(functools.partial(file.readline, MAX_LINE_BYTES + 1), b"")
                for number, line in enumerate(itertools.islice(lines, most), 1):
                    if len(line) > MAX_LINE_BYTES:
                        limit = f"{MAX_LINE_BYTES // 2**20} MiB"
                        raise JournalError(f"{self.path}, line {number}, is longer than the limit of {limit}.")
                    if line.isspace():
                        continue
                    if not line.endswith(b"\n") and _is_cut_short(line, number):
                        self.is_torn = True
                        return
                    yield number, line
        except OSError as error:
            raise _unreadable(self.path, error) from None

    def _parse(self, number: int, line: bytes) -> Record:
        try:
            return parse(line)
        except BadLine as fault:
            raise JournalError(f"{self.path}, line {number}, {fault}.") from None


def _is_cut_short(last_line: bytes, number: int) -> bool:
    """A last line without a newline may still be whole, since an editor may drop that."""
    try:
        parse(last_line)
    except BadLine as fault:
        return isinstance(fault, NotJson) and (number > 1 or (last_line.startswith(b"{") and b"\r" not in last_line))
    return False


@dataclass
class JobJournal:
    """One job's share of a file."""

    journal: Journal
    job: Job

    @property
    def path(self) -> str:
        """`diff` accepts this name."""
        return f"{self.journal.path}#{self.job.number}" if len(self.journal.jobs) > 1 else str(self.journal.path)

    def start(self) -> Record | None:
        return parse(self.job.start_line) if self.job.start_line else None

    def __iter__(self) -> Iterator[Record]:
        return (record for number, record in self.journal if number == self.job.number)


def name_run(start: Record | None) -> str:
    if start is None:
        return "a run whose start record is not in this file"
    run, release = start["run"], start["releases"].get("deepspeed")
    backend = f"DeepSpeed {release}, {name_stage(run.get('stage'))}" if release else "plain PyTorch"
    if release and (start.get("settings") or {}).get("observe"):
        backend += " (stock, observed)"
    return f"{run.get('model')}, {backend}, {run['precision']}, {counted(run['ranks'], 'rank')}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
