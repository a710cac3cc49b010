"""Finds experts that are ordinary modules, and tells which of them a backward reaches."""

from collections.abc import Iterator

from .lazy import torch
from .types import Module, Tensor


def expert_lists(model: Module) -> Iterator[Module]:
    containers = (torch.nn.ModuleList, torch.nn.ModuleDict)
    for name, module in model.named_modules():
        if name.endswith("experts") and isinstance(module, containers) and len(module) > 1:
            yield module


def current_backward() -> int:
    """Returns the id of the backward that is under way, or a negative number outside of one."""
    return int(torch._C._current_graph_task_id())


def is_reached_by_backward(param: Tensor) -> bool:
    """Returns whether the backward that is under way has reached the parameter, or will."""
    if current_backward() < 0 or not param.requires_grad:
        return False
    with torch.enable_grad():
        accumulator = param.view_as(param).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
    return accumulator is not None and torch._C._will_engine_execute_node(accumulator)
