"""Under AutoTP each rank's q_norm and k_norm see only its own heads, and nothing sums their gradients."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from ..compat import features
from ..compat.hooks import points
from ..compat.hooks.call import Call
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Feature, Symptom
from ..utils.lazy import dist, torch
from .patch import Affected, Patch

_SAME = 0.02  # This allows for rounding in bf16.


@dataclass
class _Switch:
    """From a forward to the end of its step, so that the hooks fall silent once the plugin is taken off."""

    on: bool = False


def _summed(switch: _Switch, ranks: Any, gradient: Any) -> Any:
    if not switch.on:
        return None
    total = gradient.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=ranks)
    # The norm is chosen by its name. If all ranks have the same gradient, it has seen all heads after all.
    mean = total / dist.get_world_size(ranks)
    return gradient.where((mean - gradient).norm() <= _SAME * mean.norm(), total)


def hook_norms(built: Call, adapter: OptimizerAdapter) -> object:
    for param, ranks in list(features.head_norm_weights(adapter.engine)):
        if param.requires_grad:
            param.register_hook(functools.partial(_summed, built.memory(_Switch), ranks))
            built.acted()
    return built.proceed()


def switch_on(call: Call, adapter: OptimizerAdapter) -> object:
    call.memory(_Switch).on = True
    return call.proceed()


def switch_off(step: Call, adapter: OptimizerAdapter) -> object:
    step.memory(_Switch).on = False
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
                points.FORWARD.on(switch_on),
                points.BACKWARD.on(switch_on),
                points.MODEL_STEP.on(switch_off),
            ],
            feature=Feature.HEAD_NORMS,
        ),
    ),
    harmless=False,  # a release that sums them without a hook on the weight would get the sum twice
    symptoms=(Symptom.COPIES,),
    alters_resume="The ranks' q_norm and k_norm have drifted apart. They get the same gradient from here on.",
)
