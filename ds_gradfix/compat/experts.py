"""DeepSpeed's mixture of experts."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from ..utils.lazy import dist, groups, torch
from ..utils.shadow import shadowed
from . import parallel
from .engine import Engine


def expert_parallel_size(engine: Engine, expert_group: str) -> float:
    return parallel.data_parallel_size(engine) / dist.get_world_size(parallel.expert_replica_group(expert_group))


def expert_slot(engine: Engine, param: Any) -> tuple[int, int] | None:
    """Which of how many tensors of its name in the data-parallel group this is. None where they reach beyond it."""
    if not parallel.is_expert(param):
        return 0, 1
    if parallel.tensor_parallel_size(engine) > 1 or hasattr(param, "ds_id"):
        return None
    group = groups._get_expert_parallel_group(parallel.expert_group_of(param))
    return dist.get_rank(group), dist.get_world_size(group)


def router_widening_a_copy(router: Any) -> AbstractContextManager[None]:
    """Inside, the router computes in fp32, and its weight stays the tensor that it is."""
    linear = router.wg
    return shadowed(
        linear, float=lambda: linear, forward=lambda x: torch.nn.functional.linear(x, linear.weight.float())
    )
