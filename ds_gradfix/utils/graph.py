"""Walks an autograd graph."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

from .types import Node


def walk(
    top: Node | None, counted: Container[Node] = (), seen: set[tuple[Node, int]] | None = None
) -> Iterator[tuple[Node, int]]:
    """Yields `top` and every node that it depends on, each with the number of `counted` nodes on the path to it.

    A node comes once for each such number. Walks that share `seen` leave out what an earlier one has visited.
    """
    seen = set() if seen is None else seen
    waiting = [(top, 0)]  # Graphs are too deep for recursion.
    while waiting:
        node, above = waiting.pop()
        if node is not None and (visit := (node, above + (node in counted))) not in seen:
            seen.add(visit)
            yield visit
            waiting += [(operand, visit[1]) for operand, _ in node.next_functions]


def metadata_of(node: Node) -> dict[object, Any]:
    return node.metadata  # type: ignore[return-value]  # torch annotates this attribute as a method.
