"""Notes on a loss's graph node that Lightning has divided it by its accumulation steps."""

from __future__ import annotations

from ..utils.graph import metadata_of
from ..utils.types import Node

_DIVISOR = "ds_gradfix_lightnings_divisor"


def note_division(loss: object, steps: int) -> None:
    if steps > 1 and (node := getattr(loss, "grad_fn", None)) is not None:
        metadata_of(node)[_DIVISOR] = steps


def is_divided_by(node: Node | None, steps: int) -> bool:
    return node is not None and metadata_of(node).get(_DIVISOR) == steps
