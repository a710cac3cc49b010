"""Under AutoTP each rank's q_norm and k_norm see only its own heads, and nothing sums their gradients."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ..compat import features
from ..compat.hooks import Call, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Feature, Symptom
from ..utils.lazy import dist, torch
from ..utils.types import ProcessGroup, Tensor
from .patch import Affected, Patch

_SAME_GRADIENT = 0.02  # This allows for rounding in bf16.


@dataclass
class _Summing:
    """It is on only from a forward to the end of its step, so the tensor hooks do nothing after unapply()."""

    on: bool = False


def _summed(summing: _Summing, ranks: ProcessGroup, gradient: Tensor) -> Tensor | None:
    if not summing.on:
        return None
    total = gradient.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=ranks)
    # The layer was chosen by its name. If all ranks have the same gradient, it has seen all heads after all.
    mean = total / dist.get_world_size(ranks)
    return gradient.where((mean - gradient).norm() <= _SAME_GRADIENT * mean.norm(), total)


def hook_norms(built: Call, adapter: OptimizerAdapter) -> object:
    for param, ranks in list(features.head_norm_weights(adapter.engine)):
        if param.requires_grad:
            param.register_hook(functools.partial(_summed, built.memory(_Summing), ranks))
            built.acted()
    return built.proceed()


def start_summing(call: Call, adapter: OptimizerAdapter) -> object:
    call.memory(_Summing).on = True
    return call.proceed()


def stop_summing(step: Call, adapter: OptimizerAdapter) -> object:
    step.memory(_Summing).on = False
    return step.proceed()


PATCH = Patch(
    name="head-norms",
    summary="q_norm and k_norm get the gradient of one rank's heads alone, and the ranks drift apart.",
    affects=(
        Affected(
            (">=0.16.4",),
            "AutoTP with q_norm or k_norm",
            lambda run: run.exceeds("tensor_parallel.autotp_size", 1),
            [
                points.BUILT.on(hook_norms),
                points.FORWARD.on(start_summing),
                points.BACKWARD.on(start_summing),
                points.MODEL_STEP.on(stop_summing),
            ],
            feature=Feature.HEAD_NORMS,
        ),
    ),
    harmless=False,  # A release that sums them without a hook on the weight would get the sum twice.
    symptoms=(Symptom.COPIES,),
    alters_resume="The ranks' q_norm and k_norm have drifted apart. They get the same gradient from here on.",
)
