"""The router converts its own weight to fp32 in every forward, which cuts it off from ZeRO's reduction hook."""

from __future__ import annotations

from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call
from ..compat.lazy import torch
from ..compat.seams import Seam
from ..compat.shadow import shadowed
from .patch import Patch


def widen_a_copy(route: Call, optimizer: OptimizerAdapter) -> object:
    linear = route.owner.wg
    route.acted()
    with shadowed(linear, float=lambda: linear, forward=lambda x: torch.nn.functional.linear(x, linear.weight.float())):
        return route.proceed()


PATCH = Patch(
    name="moe-gate",
    summary="The router's gradient is not reduced across the ranks.",
    releases=(">=0.12.3,<=0.13.5",),
    trigger="a mixture of experts in fp16 or bf16",
    needed=lambda run: run.moe and run.precision != "fp32",
    hooks={Seam.ROUTE: widen_a_copy},
)
