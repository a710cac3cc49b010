"""The norms of single parameters, and their grouping into as many blocks as a chart can show."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

MOST_BLOCKS = 32
_NUMBERED = re.compile(r"(.*?(?<![^.]))(\d+)(?![^.])")  # up to the first part of a name that is a number


class LayerNorms(NamedTuple):
    gradient: float  # of the whole gradient, unscaled and before clipping
    weight: float  # after the step
    update: float  # 0 in a skipped step


LOGGED_PREFIXES = tuple(f"layer_{kind}/" for kind in LayerNorms._fields)


def blocks_of(names: Iterable[str]) -> dict[str, str]:
    """For each parameter: its numbered layer, or a run of such layers if there are many, or else its module."""
    found = {name: _NUMBERED.match(name) for name in names}
    layers = {(match[1], int(match[2])) for match in found.values() if match}
    size = -(-len(layers) // MOST_BLOCKS)
    last = dict(sorted(layers))  # by stem, its highest number
    modules = {name.rpartition(".")[0] or name for name, match in found.items() if not match}

    def block(name: str) -> str:
        if (match := found[name]) is None:
            return name.rpartition(".")[0] or name if len(modules) <= MOST_BLOCKS else name.partition(".")[0]
        first = int(match[2]) // size * size
        end = min(first + size - 1, last[match[1]])
        return f"{match[1]}{first}" + (f"-{end}" if end > first else "")

    return {name: block(name) for name in found}


def by_block(norms: Mapping[str, LayerNorms]) -> dict[str, float]:
    """As keys of a log. One that is not finite is left out, since JSON has no such number."""
    members: dict[str, list[float]] = {}
    for name, block in blocks_of(norms).items():
        for prefix, value in zip(LOGGED_PREFIXES, norms[name]):
            members.setdefault(prefix + block, []).append(value)
    return {key: norm for key, values in members.items() if math.isfinite(norm := math.hypot(*values))}
