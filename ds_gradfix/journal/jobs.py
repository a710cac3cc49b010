"""Tells which lines of a file belong to which job, and which steps a resume has replaced.

A start record names its job. Where it does not, as in the first journals of version 1, several jobs may share the
file, even at the same time. Their steps are then told apart by their numbers.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections import defaultdict
from dataclasses import dataclass, field

from .format import Record


@dataclass(eq=False)
class Job:
    """One training, across all its resumes."""

    number: int  # The jobs of a file count from 1.
    start_line: bytes = b""  # This is its latest start record, if it has one.
    has_steps: bool = False
    next_step: int = 1
    is_mixed: bool = False  # Another job wrote at the same time, so single records may belong to that one.
    parts: list[Part] = field(default_factory=list)


@dataclass(eq=False)
class Part:
    """The records from one start or resume to the next."""

    first_step: float = math.inf
    end: float = math.inf  # A later part has gone back to this step.
    job: int = 0


@dataclass(eq=False)
class _Launch:
    """What one engine wrote after its start record."""

    start_line: bytes = b""
    job_id: str | None = None
    setup: bytes = b""  # This is a digest of the model's class and the config.
    parts: list[Part] = field(default_factory=lambda: [Part()])
    next_step: int = 1
    has_steps: bool = False
    is_resumed: bool = False  # It loaded a checkpoint before its first step.
    is_mixed: bool = False


class JobFinder:
    """Takes a file's start, resume and step records in order, each in constant time, and then gives its jobs."""

    def __init__(self) -> None:
        self._current = _Launch()  # This one takes lines that a log rotation has left without a start record.
        self._launches = [self._current]
        self._waiting: dict[int, dict[_Launch, None]] = defaultdict(dict)  # These are the others, by next step.
        self.stretches = [(0, self._current.parts[0])]  # From each line number on, records belong to that part.

    def see_start(self, line_number: int, line: bytes, record: Record) -> None:
        setup = json.dumps([record["run"].get("model"), record.get("config")], sort_keys=True)
        self._launches.append(_Launch(line, record.get("job"), hashlib.sha256(setup.encode()).digest()))
        self._turn_to(self._launches[-1], line_number)

    def see_resume(self, line_number: int, step: int) -> None:
        launch = self._current if self._launches[-1].has_steps else self._launches[-1]
        launch.parts.append(Part())
        self._turn_to(launch, line_number)
        launch.next_step = step + 1
        if not launch.has_steps:
            launch.is_resumed = step > 0

    def see_step(self, line_number: int, step: int) -> None:
        if step != self._current.next_step and self._current.job_id is None and self._waiting.get(step):
            launch, _ = self._waiting[step].popitem()
            launch.is_mixed = self._current.is_mixed = True
            self._turn_to(launch, line_number)
        launch, part = self._current, self._current.parts[-1]
        launch.next_step, launch.has_steps = step + 1, True
        if part.first_step == math.inf:
            part.first_step = step

    def _turn_to(self, launch: _Launch, line_number: int) -> None:
        if self._current.start_line or self._current.has_steps:
            self._waiting[self._current.next_step][self._current] = None
        self._waiting[launch.next_step].pop(launch, None)
        self._current = launch
        self.stretches.append((line_number, launch.parts[-1]))

    def jobs(self, begins_with_start: bool) -> list[Job]:
        """Call it once the whole file has been seen."""
        jobs: list[Job] = []
        latest: dict[str | bytes, Job] = {}
        for launch in self._launches[1:] if begins_with_start else self._launches:
            key = launch.job_id or launch.setup
            job = latest.get(key)
            if job is None or not _continues(launch, job):
                jobs.append(job := Job(len(jobs) + 1))
                latest[key] = job
            job.start_line, job.is_mixed = launch.start_line, job.is_mixed or launch.is_mixed
            if launch.has_steps:
                job.has_steps, job.next_step = True, launch.next_step
            job.parts += launch.parts
        for job in jobs:
            end = math.inf
            for part in reversed(job.parts):
                part.job, part.end = job.number, end
                end = min(end, part.first_step)
        return jobs


def _continues(launch: _Launch, job: Job) -> bool:
    """The two have the same id, or else the same model and config. Only a resume may go back to an earlier step."""
    if not (launch.has_steps and job.has_steps):
        return True
    goes_back = min(part.first_step for part in launch.parts) < job.next_step
    return (launch.is_resumed or not goes_back) and not (launch.is_mixed and job.is_mixed)
