"""Walks an autograd graph."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Container, Iterator
from typing import Any

from .lazy import torch
from .types import Node, Tensor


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


def functions_and_leaves(top: Node) -> tuple[list[str], set[Tensor]]:
    """Returns the name of each custom function in the graph, and the tensors whose gradients it accumulates."""
    nodes, custom = [node for node, _ in walk(top)], torch.autograd.function.BackwardCFunction
    leaves = {
        leaf for node in nodes if not isinstance(node, custom) and (leaf := getattr(node, "variable", None)) is not None
    }
    return [type(node).__name__ for node in nodes if isinstance(node, custom)], leaves


def current_backward() -> int:
    """Returns the id of the backward that is under way, or a negative number outside of one."""
    return int(torch._C._current_graph_task_id())


def is_for_chosen_inputs() -> bool:
    """Returns whether the backward under way, if any, is one like autograd.grad(), which leaves `.grad` alone."""
    return not torch.autograd._is_checkpoint_valid()


def backward_reaches(param: Tensor) -> bool:
    """Returns whether the backward that is under way has reached the parameter, or will."""
    if not param.requires_grad:
        return False
    with torch.enable_grad():
        accumulator = param.view_as(param).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
    return accumulator is not None and torch._C._will_engine_execute_node(accumulator)


def metadata_of(node: Node) -> dict[object, Any]:
    return node.metadata  # type: ignore[return-value]  # torch annotates this attribute as a method.


def losses_of_backward() -> list[Tensor]:
    """Returns what the backward under way was called on. Autograd may run its hooks in a thread of its own."""
    code = torch.autograd.backward.__code__
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    given = next((frame.f_locals["tensors"] for frame in frames if frame.f_code is code), ())
    return [each for each in (given if isinstance(given, (list, tuple)) else [given]) if torch.is_tensor(each)]


def products_to_leaves(losses: list[Tensor], key: object, past_factors: bool = True) -> Iterator[tuple[Tensor, int]]:
    """Yields each leaf with the product of the factors on a path to it, once for each such product.

    A tensor's factor is in the metadata of its node, under `key` and its number among the node's outputs.
    Without `past_factors`, a path ends at its first factor.
    """
    seen, waiting = set(), [(loss.grad_fn, loss.output_nr, 1) for loss in losses]
    while waiting:
        node, output, product = waiting.pop()
        if node is not None and (visit := (node, product * metadata_of(node).get((key, output), 1))) not in seen:
            seen.add(visit)
            if past_factors or visit[1] == 1:
                waiting += [(operand, number, visit[1]) for operand, number in node.next_functions]
            if torch.is_tensor(leaf := getattr(node, "variable", None)):
                yield leaf, visit[1]
