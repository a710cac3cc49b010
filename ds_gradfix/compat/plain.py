"""fp32 without ZeRO: the engine clips, and steps the user's optimizer itself."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from ..facts import Family, is_tested
from . import parallel
from .adapter import MasterSlice, OptimizerAdapter
from .call import Call, Hooks
from .lazy import torch
from .seams import Seam


class PlainAdapter(OptimizerAdapter):
    family = Family.PLAIN
    step_seam = Seam.MODEL_STEP

    @property
    def inner(self) -> Any:
        return self.optimizer

    @property
    def clip_limit(self) -> float:
        return float(self.engine.gradient_clipping())

    def set_clip_limit(self, limit: float) -> None:
        self.engine._config.gradient_clipping = limit

    @property
    def grad_scaler(self) -> Any:
        return vars(self.engine).get("torch_autocast_z0_gradscaler")

    @property
    def loss_scale(self) -> float:
        return float(self.grad_scaler.get_scale()) if self.grad_scaler else 1.0

    @property
    def lowest_loss_scale(self) -> float | None:
        return 1.0 if self.grad_scaler else None

    @property
    def clipping_gives_norm(self) -> bool:
        """Whether the engine's clipping will run, and find a norm that can be trusted."""
        return self.clip_limit > 0 and self.engine.mpu is None and not self.engine.has_moe_layers

    def gradients(self) -> list[tuple[Any, Any]]:
        return [(param, param.grad) for param in self.parameters() if param.grad is not None]

    def measure_norm(self) -> float:
        if self.scaled_norm is None:
            self.scaled_norm = parallel.global_norm(self.engine, self.gradients())
            if self.norm_is_bad:
                self.note_culprits()
        return self.scaled_norm

    def optimized_parameters(self) -> list[Any]:
        return self.masters()

    def clip_by_whole_norm(self) -> float:
        """Stands in for the engine's clipping, which runs after any loss scale has been taken off."""
        if self.scaled_norm is None:
            self.scaled_norm = self.measure_norm() * self.step_scale
        norm = self.scaled_norm / self.step_scale
        if (factor := self.clip_factor(norm)) < 1:
            with torch.no_grad():  # not detach(), through which a sparse gradient does not change
                for _, gradient in self.gradients():
                    gradient.mul_(factor)
        return norm

    def observers(self) -> Hooks:
        return {Seam.MODEL_STEP: _measure_unless_clipping_will, Seam.PLAIN_CLIP: _note_clipping_norm}

    def parameter_groups(self) -> list[list[Any]]:
        # The engine clips all of the model, whatever the optimizer holds.
        return [list(self.engine.module.parameters())]

    def _slice_masters(self) -> Iterator[MasterSlice]:
        for index, group in enumerate(self.inner.param_groups):
            for param in group["params"]:
                yield MasterSlice(param, index, param, 0, param.numel(), 0)


def _measure_unless_clipping_will(step: Call, optimizer: PlainAdapter) -> object:
    if not optimizer.clipping_gives_norm:
        optimizer.measure_norm()
    return step.proceed()


def _note_clipping_norm(clip: Call, optimizer: PlainAdapter) -> object:
    if optimizer.scaled_norm is None and is_tested(sys.modules["deepspeed"].__version__):
        clip.replace("parameters", _with_alarm(list(clip.argument("parameters")), optimizer.note_culprits))
    norm = clip.proceed()
    if optimizer.scaled_norm is None:
        optimizer.scaled_norm = parallel.combine_norms([float(norm)]) * optimizer.step_scale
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
