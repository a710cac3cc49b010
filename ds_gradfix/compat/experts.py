"""DeepSpeed's mixture of experts."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from . import parallel
from .engine import Engine
from .lazy import dist, torch
from .shadow import shadowed


def expert_parallel_size(engine: Engine, expert_group: str) -> float:
    return parallel.data_parallel_size(engine) / dist.get_world_size(parallel.expert_replica_group(expert_group))


def router_widening_a_copy(router: Any) -> AbstractContextManager[None]:
    """Inside, the router computes in fp32, and its weight stays the tensor that it is."""
    linear = router.wg
    return shadowed(
        linear, float=lambda: linear, forward=lambda x: torch.nn.functional.linear(x, linear.weight.float())
    )
