"""Names parameters and modules in messages."""

import re
from collections import Counter
from collections.abc import Iterable

from ..terminal import inert
from .types import Module


def grouped(names: Iterable[str], most: int = 6) -> str:
    return ", ".join(groups_of(names, most))


def groups_of(names: Iterable[str], most: int) -> list[str]:
    """Folds names that differ only in their numbers into one, such as "layers.*.lora_A.weight (32)".

    It returns at most `most` entries, and the last one says how many names are left out.
    """
    examples: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for name in map(inert, names):
        pattern = re.sub(r"(?<![^.])\d+(?![^. ])", "*", name)
        examples.setdefault(pattern, name)
        counts[pattern] += 1
    parts = [examples[pattern] if count == 1 else f"{pattern} ({count})" for pattern, count in counts.items()]
    if hidden := sum(list(counts.values())[most:]):
        parts[most - 1] += f" and {hidden} more"
    return parts[:most]


def describe_module(name: str, module: Module) -> str:
    return inert(f"{name or 'the model'} ({type(module).__name__})")
