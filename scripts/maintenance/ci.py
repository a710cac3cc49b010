"""Decides which tests a commit's CI runs. What is too much for one run is shared out over a cycle of turns."""

from __future__ import annotations

import hashlib
import math
from pathlib import Path
from typing import NamedTuple

_SOURCES = ("ds_gradfix", "scripts", "tests", "patches", "docs")
_SUFFIXES = (".py", ".md", ".csv", ".txt")


class Job(NamedTuple):
    arguments: str  # of scripts/test
    shares: int = 1  # a turn runs one of so many parts


# The longest come first, so that the two cores finish together.
JOBS = (
    Job("tests --share 1/2"),
    Job("tests --share 2/2"),
    *(Job(f"-m any_release --deepspeed {release}", 8) for release in ("0.15.4", "0.18.9", "0.17.6", "0.13.5")),
    Job("-m harm", 2),
    *(Job(f"-m any_stack --stack {stack}", 3) for stack in ("4.47.1", "4.38.2", "4.57.6")),
    Job("tests/patches/test_stacks.py -k own-step --stack 4.46.1"),
    Job("tests/audit/test_upstream_rows.py --stack 5.15.1"),
    Job("tests/audit/test_upstream_rows.py --deepspeed 0.20.2"),
    Job("tests/patches/test_weight_edits_gathered.py --deepspeed 0.17.2"),
)
TURNS = math.lcm(*(job.shares for job in JOBS))


def turn_of(root: Path) -> int:
    """Drawn from the sources' contents, so that an export without history draws what its commit draws."""
    files = (path for folder in _SOURCES for path in (root / folder).rglob("*") if path.suffix in _SUFFIXES)
    digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in files)
    return int(hashlib.sha256(b"".join(digests)).hexdigest(), 16) % TURNS


def runs_of(turn: int) -> list[str]:
    """The arguments of each run. Neighbouring jobs take different parts, so a turn reaches as many tests as it can."""
    return [
        job.arguments if job.shares == 1 else f"{job.arguments} --share {(turn + index) % job.shares + 1}/{job.shares}"
        for index, job in enumerate(JOBS)
    ]
