"""The records of a journal, the names of its files, and its limits. docs/formats.md describes them."""

from __future__ import annotations

import math
import re
from typing import Any

VERSION = 1
Record = dict[str, Any]
TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"

MAX_LINE_BYTES = 2**27  # This holds the fingerprints of about 150,000 tensors.
MAX_DEPTH = 64
MAX_DIGITS = 100
MAX_NAME_LENGTH = 4000
MAX_COUNT = 2**53  # This bounds counts of steps or ranks.
MAX_NUMBER = 1e100  # This is far beyond the square of fp32's largest number.

FILE_NAME = re.compile(r"engine-([0-9]+)(?:-job-([0-9]+))?\.jsonl")


def file_name(engine: int, job: int = 1) -> str:
    return f"engine-{engine}.jsonl" if job == 1 else f"engine-{engine}-job-{job}.jsonl"


def compact(value: float | None) -> float | None:
    """Keeps the digits that fp32 has. Returns None for what is not finite, or too large for a reader."""
    return float(f"{value:.7g}") if value is not None and math.fabs(value) < MAX_NUMBER else None
