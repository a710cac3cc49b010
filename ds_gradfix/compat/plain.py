"""fp32 without ZeRO: the engine clips, and steps the user's optimizer itself."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from ..facts import Family, is_tested
from ..step import Gradient
from . import parallel, seams
from .adapter import MasterSlice, OptimizerAdapter
from .call import Call
from .calls import Clip
from .lazy import torch
from .seams import Hooks


class PlainAdapter(OptimizerAdapter):
    family = Family.PLAIN
    step_seam = seams.MODEL_STEP

    @property
    def inner(self) -> Any:
        return self.wrapper

    @property
    def clip_limit(self) -> float:
        return self.engine.configured_clip_limit

    def set_clip_limit(self, limit: float) -> None:
        self.engine.raw._config.gradient_clipping = limit

    @property
    def grad_scaler(self) -> Any:
        return vars(self.engine.raw).get("torch_autocast_z0_gradscaler")

    @property
    def loss_scale(self) -> float:
        return float(self.grad_scaler.get_scale()) if self.grad_scaler else 1.0

    @property
    def lowest_loss_scale(self) -> float | None:
        return 1.0 if self.grad_scaler else None

    @property
    def clipping_gives_norm(self) -> bool:
        """Whether the engine's clipping will run, and find a norm that can be trusted."""
        return self.clip_limit > 0 and self.engine.raw.mpu is None and not self.engine.raw.has_moe_layers

    def optimized_parameters(self) -> list[Any]:
        return self.masters()

    def received_gradients(self) -> list[Gradient]:
        return self._final_gradients()

    def clip_by_whole_norm(self) -> float:
        """Stands in for the engine's clipping, which runs after any loss scale has been taken off."""
        step = self.step
        if step.scaled_norm is None:
            self.reach_verdict(parallel.global_norm(self.engine, step.gradients()) * step.loss_scale)
        norm = step.norms()[0] or 0.0
        if (factor := step.clip_factor(norm)) < 1:
            with torch.no_grad():  # not detach(), through which a sparse gradient does not change
                for gradient in step.gradients():
                    gradient.values.mul_(factor)
        return norm

    def reach_verdict(self, scaled_norm: float) -> None:
        self.step.take_norm(scaled_norm)
        self.decide()

    def inner_hooks(self) -> Hooks:
        measure = seams.MODEL_STEP.on(_measure_unless_clipping_will, only=PlainAdapter)
        return [*super().inner_hooks(), measure, seams.PLAIN_CLIP.on(_take_norm_from_clipping)]

    def _final_gradients(self) -> list[Gradient]:
        return [Gradient(param, param.grad) for param in self.parameters() if param.grad is not None]

    def parameter_groups(self) -> list[list[Any]]:
        # The engine clips all of the model, whatever the optimizer holds.
        return [list(self.engine.model.parameters())]

    def _slice_masters(self) -> Iterator[MasterSlice]:
        for index, group in enumerate(self.inner.param_groups):
            for param in group["params"]:
                yield MasterSlice(param, index, param, 0, param.numel(), 0)


def _measure_unless_clipping_will(step: Call, adapter: PlainAdapter) -> object:
    if not adapter.clipping_gives_norm:
        adapter.reach_verdict(parallel.global_norm(adapter.engine, adapter.step.gradients()))
    return step.proceed()


def _take_norm_from_clipping(clip: Clip, adapter: PlainAdapter) -> object:
    step = adapter.step
    if step.scaled_norm is None and is_tested(sys.modules["deepspeed"].__version__):
        clip.params = _with_alarm(list(clip.params), lambda: adapter.reach_verdict(math.inf))
    norm = clip.proceed()
    if step.scaled_norm is None:
        adapter.reach_verdict(parallel.combine_norms([float(norm)]) * step.loss_scale)
    return norm


def _with_alarm(params: list[Any], alarm: Callable[[], object]) -> list[Any]:
    """Clipping multiplies every gradient by a NaN factor, after which none can be told from the one at fault.

    The first parameter's stand-in sees the factor before any gradient does. That spares a pass of our own.
    """
    first = next((index for index, param in enumerate(params) if param.grad is not None), None)
    if first is None or params[first].grad.is_sparse:
        return params
    # Each .data is a tensor object of our own. With only one, a cycle would keep the gradient alive.
    gradient, target = params[first].grad.data, params[first].grad.data

    def multiply(factor: Any) -> Any:
        if not factor > 0:
            alarm()
        return target.mul_(factor)

    gradient.mul_ = multiply
    stand_in = SimpleNamespace(grad=SimpleNamespace(data=gradient), device=params[first].device)
    return [*params[:first], stand_in, *params[first + 1 :]]
