"""How messages name parameters and modules."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

_PATTERNS_SHOWN = 6


def grouped(names: Iterable[str]) -> str:
    """Folds names that differ only in their numbers: "layers.*.lora_A.weight (32)"."""
    examples: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for name in names:
        pattern = re.sub(r"(?<![^.])\d+(?![^. ])", "*", name)
        examples.setdefault(pattern, name)
        counts[pattern] += 1
    parts = [examples[pattern] if count == 1 else f"{pattern} ({count})" for pattern, count in counts.items()]
    hidden = sum(list(counts.values())[_PATTERNS_SHOWN:])
    return ", ".join(parts[:_PATTERNS_SHOWN]) + (f" and {hidden} more" if hidden else "")


def describe_module(name: str, module: Any) -> str:
    return f"{name or 'the model'} ({type(module).__name__})"
