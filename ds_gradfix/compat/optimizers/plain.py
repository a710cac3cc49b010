"""Adapts fp32 without ZeRO. There is no wrapper, so the engine clips and steps the user's optimizer itself."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from ...run_info import Family
from ...step import Gradient, Phase
from ...utils.introspection import is_user_code
from ...utils.lazy import torch
from ...utils.types import Optimizer, Tensor
from ...versions import is_tested
from .. import parallel
from ..engine import Engine
from ..hooks import Call, points
from ..hooks.calls import Clip, InnerStep
from ..hooks.points import ENGINE, Hooks
from .adapter import MasterSlice, OptimizerAdapter
from .step_owner import LeaveStep


class PlainAdapter(OptimizerAdapter):
    """Takes the norm from the engine's clipping where it can, and otherwise measures it before the step.

    Without clipping, the script's own hooks may still remove a NaN. The verdict on a bad norm is then put off until the
    last pre-hook of the user's optimizer.
    """

    family = Family.PLAIN
    has_flat_masters = False
    step_point = points.MODEL_STEP

    def __init__(self, engine: Engine, wrapper: Optimizer) -> None:
        super().__init__(engine, wrapper)
        self._ids_at_build = set(map(id, engine.model.parameters()))
        self._awaits_verdict = self._clipping_was_bypassed = False

    def take_over(self, optimizer: Optimizer) -> None:
        """Switches to an optimizer that the script has assigned in place of the first."""
        self.clear_verdict()
        self.wrapper = optimizer
        vars(self).pop("kind", None)
        self._note_given_optimizer()

    @property
    def inner(self) -> Optimizer:
        return self.wrapper

    @property
    def clip_limit(self) -> float:
        return self.engine.configured_clip_limit

    def set_clip_limit(self, limit: float) -> None:
        self.engine.raw._config.gradient_clipping = limit

    @property
    def grad_scaler(self) -> torch.GradScaler | None:
        return vars(self.engine.raw).get("torch_autocast_z0_gradscaler")

    @property
    def loss_scale(self) -> float:
        return float(self.grad_scaler.get_scale()) if self.grad_scaler else 1.0

    @property
    def lowest_loss_scale(self) -> float | None:
        return 1.0 if self.grad_scaler else None

    @property
    def clipping_gives_norm(self) -> bool:
        """Says whether the engine's clipping will run, and find a norm that can be trusted."""
        raw = self.engine.raw
        if not self._engine_clips or raw.mpu is not None or raw.has_moe_layers:
            return False
        return is_tested(sys.modules["deepspeed"].__version__)  # Others may refuse _watching_clip_factor's stand-in.

    @property
    def has_own_clipping(self) -> bool:
        functions = (self.engine.raw.clip_fp32_gradients, sys.modules[ENGINE.module].clip_grad_norm_)
        return self._clipping_was_bypassed or any(map(is_user_code, functions))

    @property
    def _engine_clips(self) -> bool:
        """If it does, all ranks meet in the clipping's collective, even with the reduction off."""
        return self.clip_limit > 0 and not self.has_own_clipping

    def _norm_of(self, gradients: list[Gradient]) -> float:
        norm_of = parallel.global_norm if self.ranks_are_together or self._engine_clips else parallel.norm_of_replica
        return norm_of(self.engine, gradients)

    def _can_judge_in_optimizer(self) -> bool:
        inner = self.inner
        is_hooked = getattr(getattr(type(inner), "step", None), "hooked", False)
        takes_hooks = is_hooked and "_optimizer_step_pre_hooks" in vars(inner)
        return self.has_rules and takes_hooks and not (self._engine_clips or self.grad_scaler)

    def optimized_parameters(self) -> list[Tensor]:
        return self.masters()

    def group_given_by_script(self, param: Tensor, group_count: int) -> int | None:
        """Nothing rearranges these groups but the script itself."""
        groups = self.inner.param_groups if len(self.inner.param_groups) == group_count else []
        return next((index for index, group in enumerate(groups) if id(param) in map(id, group["params"])), None)

    def received_gradients(self) -> list[Gradient]:
        return self.final_gradients()

    def clip_by_whole_norm(self) -> float:
        """Stands in for the engine's clipping, which runs after any loss scale has been taken off."""
        step = self.step
        if step.scaled_norm is None:
            self.reach_verdict(parallel.global_norm(self.engine, step.gradients()) * step.loss_scale)
        norm = step.norms()[0] or 0.0
        if (factor := step.clip_factor(norm)) < 1:
            with torch.no_grad():  # A sparse gradient would not change through detach().
                for gradient in step.gradients():
                    gradient.values.mul_(factor)
        return norm

    def reach_verdict(self, scaled_norm: float) -> None:
        self.step.take_norm(scaled_norm)
        self.decide()

    def inner_hooks(self) -> Hooks:
        measure = points.MODEL_STEP.on(_measure_unless_clipping_will, only=PlainAdapter)
        return [*super().inner_hooks(), measure, points.PLAIN_CLIP.on(_take_norm_from_clipping)]

    def outer_hooks(self) -> Hooks:
        return [points.INNER_STEP.on(_judge_in_optimizer, only=PlainAdapter), *super().outer_hooks()]

    @property
    def verdict_is_pending(self) -> bool:
        return self._awaits_verdict

    def final_gradients(self) -> list[Gradient]:
        return [Gradient(param, param.grad) for param in self.parameters() if param.grad is not None]

    def parameters_by_group(self) -> list[list[Tensor]]:
        return [group["params"] for group in self.inner.param_groups]

    def parameter_groups(self) -> list[list[Tensor]]:
        """The engine clips all of the model, whatever the optimizer holds. One rank alone may add a frozen copy."""
        known = self._ids_at_build
        return [[param for param in self.engine.model.parameters() if param.requires_grad or id(param) in known]]

    def _slice_masters(self) -> Iterator[MasterSlice]:
        for index, group in enumerate(self.inner.param_groups):
            for param in group["params"]:
                yield MasterSlice(param, index, param, 0, param.numel(), 0)


def _measure_unless_clipping_will(step: Call, adapter: PlainAdapter) -> object:
    adapter._awaits_verdict = False
    if not adapter.clipping_gives_norm:
        norm = adapter._norm_of(adapter.step.gradients())
        adapter._awaits_verdict = math.isinf(norm) and adapter._can_judge_in_optimizer()
        if not adapter._awaits_verdict:
            adapter.reach_verdict(norm)
    return step.proceed()


def _judge_in_optimizer(inner_step: InnerStep, adapter: PlainAdapter) -> object:
    """Judges after the script's own hooks and wrappers, and only the gradients that are about to be applied."""
    if adapter.step.phase is Phase.GRADIENTS_FINAL and not adapter._awaits_verdict:  # Clipping has not run.
        adapter._clipping_was_bypassed = True
        adapter.reach_verdict(adapter._norm_of(adapter.step.gradients()))
    if not adapter._awaits_verdict:
        return inner_step.proceed()

    def judge(*call: object) -> None:
        if adapter._awaits_verdict:
            adapter._awaits_verdict = False
            norm = adapter._norm_of([Gradient(each, each.grad) for each in adapter.masters() if each.grad is not None])
            adapter.step.was_cleaned = math.isfinite(norm)
            adapter.reach_verdict(norm)
        if adapter.step.skipped:
            raise LeaveStep

    try:
        with adapter.inner.register_step_pre_hook(judge):
            result = inner_step.proceed()
    except LeaveStep:
        return None
    if adapter._awaits_verdict:  # A wrapper of the script's has made an update of its own, or none.
        adapter._awaits_verdict = False
        adapter.step.advance(Phase.VERDICT)
    return result


def _take_norm_from_clipping(clip: Clip, adapter: PlainAdapter) -> object:
    step = adapter.step
    if step.scaled_norm is None and adapter.has_own_clipping:
        return clip.proceed()
    if step.scaled_norm is None:
        clip.params = _watching_clip_factor(list(clip.params), lambda: adapter.reach_verdict(math.inf))
    norm = clip.proceed()
    if step.scaled_norm is None:
        adapter.reach_verdict(parallel.combine_norms([float(norm)]) * step.loss_scale)
    return norm


def _watching_clip_factor(params: list[Any], on_bad_factor: Callable[[], object]) -> list[Any]:
    """Clipping multiplies every gradient by a NaN factor, after which none can be told from the one at fault.

    So the first parameter is replaced by a stand-in, which sees the factor before any gradient does. That spares a pass
    of our own.
    """
    first = next((index for index, param in enumerate(params) if param.grad is not None), None)
    if first is None or params[first].grad.is_sparse:
        return params
    # Each .data is a tensor object of our own. With only one, a cycle would keep the gradient alive.
    gradient, target = params[first].grad.data, params[first].grad.data

    def multiply(factor: Tensor | float) -> Tensor:
        if not factor > 0:
            on_bad_factor()
        return target.mul_(factor)

    gradient.mul_ = multiply
    stand_in = SimpleNamespace(grad=SimpleNamespace(data=gradient), device=params[first].device)
    return [*params[:first], stand_in, *params[first + 1 :]]
