"""DeepSpeed's mixture of experts."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from ..utils.lazy import dist, groups, torch
from ..utils.shadow import shadowed
from ..utils.types import Module, Tensor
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


def softmax_left_out() -> AbstractContextManager[None]:
    """Makes topkgating take its logits for probabilities."""
    functional = SimpleNamespace(softmax=lambda given, dim: given, one_hot=torch.nn.functional.one_hot)
    return shadowed(sys.modules["deepspeed.moe.sharded_moe"], F=functional)


def routers_by_group(engine: Engine) -> dict[tuple[int, ...], list[Module]]:
    """Maps the ranks of each expert-parallel group to the routers of the layers that exchange tokens in it."""
    found: dict[tuple[int, ...], list[Module]] = {}
    for layer in engine.raw.moe_layers if engine.routers else ():
        if layer.ep_size > 1:
            found.setdefault(tuple(parallel.ranks_in(layer.ep_group)), []).append(layer.gate)
    return found


def own_capacity(router: Any, routes: tuple[Any, ...]) -> int | None:
    """Returns how many tokens an expert takes from this rank. A router that drops none has agreed on that already."""
    if not router.drop_tokens:
        return None
    is_dense = torch.is_tensor(routes[1]) and routes[1].dim() == 3
    return int(routes[1].shape[2] if is_dense else routes[1])


def shape_of(router: Any) -> tuple[float, ...]:
    """Routers that are alike in this give the same capacity to a batch."""
    return router.k, router.capacity_factor, router.min_capacity, router.wg.out_features
