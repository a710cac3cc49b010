"""Experts that are ordinary modules, of which a forward calls only those that its tokens are routed to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .lazy import torch


def expert_lists(model: Any) -> Iterator[Any]:
    containers = (torch.nn.ModuleList, torch.nn.ModuleDict)
    for name, module in model.named_modules():
        if name.endswith("experts") and isinstance(module, containers) and len(module) > 1:
            yield module


def current_backward() -> int:
    """Negative outside one."""
    return int(torch._C._current_graph_task_id())


def is_reached_by_backward(param: Any) -> bool:
    """By the one that is under way, earlier or later. False outside a backward."""
    if current_backward() < 0 or not param.requires_grad:
        return False
    with torch.enable_grad():
        accumulator = param.view_as(param).grad_fn.next_functions[0][0]
    return bool(torch._C._will_engine_execute_node(accumulator))
