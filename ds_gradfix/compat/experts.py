"""DeepSpeed's mixture of experts."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from ..utils.lazy import dist, groups, torch
from ..utils.shadow import shadowed
from ..utils.types import Tensor
from . import parallel
from .engine import Engine


def expert_parallel_size(engine: Engine, expert_group: str) -> float:
    return parallel.data_parallel_size(engine) / dist.get_world_size(parallel.expert_replica_group(expert_group))


def expert_slot(engine: Engine, param: Tensor) -> tuple[int, int] | None:
    """Returns this tensor's index among those of its name in the data-parallel group, and their number.

    It returns None if they reach beyond that group.
    """
    if not parallel.is_expert(param):
        return 0, 1
    if parallel.tensor_parallel_size(engine) > 1 or hasattr(param, "ds_id"):
        return None
    group = groups._get_expert_parallel_group(parallel.expert_group_of(param))
    return dist.get_rank(group), dist.get_world_size(group)


def router_widening_a_copy(router: Any) -> AbstractContextManager[None]:
    """Makes the router compute in fp32 on a copy of its weight, so that the weight itself keeps its dtype."""
    linear = router.wg
    return shadowed(
        linear, float=lambda: linear, forward=lambda x: torch.nn.functional.linear(x, linear.weight.float())
    )
