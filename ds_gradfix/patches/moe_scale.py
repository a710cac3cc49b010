"""Expert gradients sum the tokens of all ranks, but are divided only by the number of the expert's copies."""

from __future__ import annotations

from typing import Any

from ..compat import parallel
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call, Hooks
from ..compat.lazy import dist
from ..compat.seams import Seam
from ..compat.zero12 import Zero12Adapter
from ..facts import Family, Run
from .patch import Patch


def shrink(gradient: Any, expert_group: str, optimizer: OptimizerAdapter) -> None:
    ranks = parallel.data_parallel_size(optimizer.engine)
    gradient.detach().div_(ranks / dist.get_world_size(parallel.expert_replica_group(expert_group)))


def shrink_in_bucket(add: Call, optimizer: Zero12Adapter) -> object:
    param = add.first
    if parallel.is_expert(param) and (gradient := optimizer.gradient_of(param)) is not None:
        shrink(gradient, param.group_name, optimizer)
        add.acted()
    return add.proceed()


def shrink_before_allreduce(reduce: Call, optimizer: OptimizerAdapter) -> object:
    for name, gradients in reduce.first.items():
        for gradient in gradients:
            shrink(gradient, name, optimizer)
    reduce.acted()
    return reduce.proceed()


def hooks_for(run: Run) -> Hooks:
    if run.family is Family.ZERO12:
        return {Seam.ADD_TO_BUCKET: shrink_in_bucket}
    return {Seam.ALLREDUCE_EXPERTS: shrink_before_allreduce}


PATCH = Patch(
    name="moe-scale",
    summary="The experts' gradients are too large by the expert-parallel size.",
    releases=(">=0.12.3,<=0.15.3",),
    trigger="a mixture of experts",
    needed=lambda run: run.moe and (run.family is Family.ZERO12 or run.on("<=0.14.0")),
    hooks=hooks_for,
    harmless=False,
)
