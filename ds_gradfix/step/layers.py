"""The norms of single parameters, and their grouping into as many blocks as a chart can show."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

MOST_BLOCKS = 32
_NUMBERED = re.compile(r"(.*?(?<![^.]))(\d+)(?![^.])")  # It matches up to a name's first number.


class LayerNorms(NamedTuple):
    """The gradient is unscaled and unclipped, and the weight is that after the step. A skipped step's update is 0."""

    gradient: float
    weight: float
    update: float


_LOGGED_PREFIXES = tuple(f"layer_{kind}/" for kind in LayerNorms._fields)


def blocks_of(names: Iterable[str]) -> dict[str, str]:
    """Maps each parameter to its numbered layer, to a range of such layers if there are many, or else to its module."""
    found = {name: _NUMBERED.match(name) for name in names}
    layers = {(match[1], int(match[2])) for match in found.values() if match}
    size = math.ceil(len(layers) / MOST_BLOCKS)
    last = dict(sorted(layers))  # This keeps each stem's highest number.
    modules = {name.rpartition(".")[0] or name for name, match in found.items() if not match}

    def block(name: str) -> str:
        if (match := found[name]) is None:
            return (name.rpartition(".")[0] or name) if len(modules) <= MOST_BLOCKS else name.partition(".")[0]
        first = int(match[2]) // size * size
        end = min(first + size - 1, last[match[1]])
        return f"{match[1]}{first}" + (f"-{end}" if end > first else "")

    return {name: block(name) for name in found}


def by_block(norms: Mapping[str, LayerNorms]) -> dict[str, float]:
    """Returns the blocks' norms under their logged keys. One that is not finite is left out, as JSON lacks it."""
    members: dict[str, list[float]] = {}
    for name, block in blocks_of(norms).items():
        for prefix, value in zip(_LOGGED_PREFIXES, norms[name]):
            members.setdefault(prefix + block, []).append(value)
    return {key: norm for key, values in members.items() if math.isfinite(norm := math.hypot(*values))}
