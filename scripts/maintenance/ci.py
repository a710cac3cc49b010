"""Decides which tests a commit's CI runs.

All tests on all versions would take too long. So a job is split into shares, and each commit draws a turn, which picks
one share of each job. A full cycle of turns reaches every test.
"""

from __future__ import annotations

import hashlib
import math
from pathlib import Path
from typing import NamedTuple

from .releases import OLD_RELEASES
from .stacks import OLD_STACKS

_SOURCES = ("ds_gradfix", "scripts", "tests", "patches", "docs")
_SUFFIXES = (".py", ".md", ".csv", ".txt")


class CiJob(NamedTuple):
    arguments: str  # of scripts/test
    shares: int = 1  # A turn runs one of so many parts.


# The longest come first, so that the two cores finish together.
JOBS = (
    *(CiJob(f"-m 'not (slow or harm)' --share {half}/2") for half in (1, 2)),
    CiJob("-m 'slow and not harm'", 6),
    *(CiJob(f"-m any_release --deepspeed {release}", 12) for release in OLD_RELEASES),
    CiJob("-m harm", 6),
    *(CiJob(f"-m any_stack --stack {stack}", 6) for stack in OLD_STACKS),
    CiJob("tests/patches/test_stacks.py -k 'own-step or short-epoch' --stack 4.46.1"),
    CiJob("tests/audit/test_upstream_rows.py --stack 5.15.1"),
    CiJob("tests/audit/test_upstream_rows.py --deepspeed 0.20.2"),
    CiJob("tests/patches/test_weight_edits_gathered.py --deepspeed 0.17.2"),
    CiJob("tests/patches/test_old_hpz.py --deepspeed 0.13.1"),
)
TURNS = math.lcm(*(job.shares for job in JOBS))


def turn_of(root: Path) -> int:
    """Hashes the sources' contents, so that a copy without git's history draws the same turn as its commit."""
    files = (path for folder in _SOURCES for path in (root / folder).rglob("*") if path.suffix in _SUFFIXES)
    digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in files)
    return int(hashlib.sha256(b"".join(digests)).hexdigest(), 16) % TURNS


def runs_of(turn: int) -> list[str]:
    """The arguments of each run. Neighbouring jobs take different parts, so a turn reaches as many tests as it can."""
    return [
        job.arguments if job.shares == 1 else f"{job.arguments} --share {(turn + index) % job.shares + 1}/{job.shares}"
        for index, job in enumerate(JOBS)
    ]
