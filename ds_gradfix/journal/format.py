"""The records of a journal. docs/journal.md describes them."""

from __future__ import annotations

import math
from typing import Any

VERSION = 1
Record = dict[str, Any]

_NUMBER, _NONE = (int, float), type(None)
# What a reader relies on. Other keys, and other types of record, are passed over.
FIELDS: dict[str, dict[str, tuple[type, ...]]] = {
    "start": {"version": (int,), "releases": (dict,), "run": (dict,), "patches": (dict,)},
    "resume": {"step": (int,)},
    "step": {
        "step": (int,),
        **dict.fromkeys(("grad_norm_pre_clip", "grad_norm_post_clip", "rate"), (*_NUMBER, _NONE)),
        "clip_limit": _NUMBER,
        "skip_reason": (str, _NONE),
    },
    "layers": {"step": (int,), "norms": (dict,)},
    "fingerprints": {"step": (int,), "data": (list, _NONE), "tensors": (dict,)},
    "audit": {"step": (int,), "findings": (list,), "not_judged": (dict,)},
    "warning": {"step": (int,), "text": (str,)},
}


def file_name(engine: int) -> str:
    return f"engine-{engine}.jsonl"


def compact(value: float | None) -> float | None:
    """The digits that fp32 has; None for what JSON cannot hold."""
    return float(f"{value:.7g}") if value is not None and math.isfinite(value) else None
