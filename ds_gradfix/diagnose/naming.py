"""How messages name parameters and modules."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any


def grouped(names: Iterable[str], most: int = 6) -> str:
    """Folds names that differ only in their numbers: "layers.*.lora_A.weight (32)"."""
    examples: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for name in names:
        pattern = re.sub(r"(?<![^.])\d+(?![^. ])", "*", name)
        examples.setdefault(pattern, name)
        counts[pattern] += 1
    parts = [examples[pattern] if count == 1 else f"{pattern} ({count})" for pattern, count in counts.items()]
    hidden = sum(list(counts.values())[most:])
    return ", ".join(parts[:most]) + (f" and {hidden} more" if hidden else "")


def describe_module(name: str, module: Any) -> str:
    return f"{name or 'the model'} ({type(module).__name__})"
