"""Adapts FP16_Optimizer ("fused") and FP16_UnfusedOptimizer, which run fp16 without ZeRO, and from 0.17.6 bf16 too."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from ...run_info import Family
from ...step import Gradient
from ...utils.introspection import script_overrides
from ...utils.lazy import torch
from ...utils.shadow import shadowed
from ...utils.tensors import sum_of_squares
from ...utils.types import Tensor
from .. import parallel
from ..hooks import Call, points
from ..hooks.calls import CombineNorms
from ..hooks.points import FUSED, Hooks
from .adapter import MasterSlice
from .early_exit import EarlyExitAdapter


class HalfAdapter(EarlyExitAdapter):
    @property
    def scaler(self) -> Any:
        """Returns the object that holds cur_scale, which moved in 0.18.6."""
        return vars(self.wrapper).get("loss_scale_config", self.wrapper)

    @property
    def loss_scale(self) -> float:
        return float(self.scaler.cur_scale)

    @property
    def lowest_loss_scale(self) -> float | None:
        return float(self.scaler.min_loss_scale) if getattr(self.scaler, "dynamic_loss_scale", False) else None

    def loss_scale_hidden(self) -> AbstractContextManager[None]:
        """Makes DeepSpeed see a loss scale of 1."""
        return shadowed(self.scaler, cur_scale=1.0)

    def turn_off_loss_scale(self) -> bool:
        """Returns whether there was one."""
        had_scale = self.loss_scale != 1
        self.scaler.cur_scale, self.scaler.dynamic_loss_scale = 1.0, False
        return had_scale

    def checkpointed_like_fp16(self) -> AbstractContextManager[None]:
        """Makes the engine keep this wrapper's state in the model's file, and look for no ZeRO files."""
        return shadowed(self.engine.raw, bfloat16_enabled=lambda: False, zero_optimization=lambda: False)

    def whole_norm(self) -> float:
        """Returns the scaled norm over all ranks' parts of the model, or DeepSpeed's marker -1 if it is bad."""
        norm = parallel.global_norm(self.engine, self.step.gradients())
        return norm if math.isfinite(norm) else -1.0

    def update_scale(self, overflow: bool) -> None:
        self.wrapper._update_scale(overflow)

    def clear_gradients(self) -> None:
        self.wrapper.zero_grad()

    @contextmanager
    def missing_state_tolerated(self) -> Iterator[list[bool]]:
        """Lets a load go on without optimizer state. The list says for each attempt whether there was any."""
        load_state_dict, found = self.wrapper.load_state_dict, []

        def load_if_saved(state: object, *args: object, **kwargs: object) -> None:
            found.append(state is not None)
            if state is not None:
                load_state_dict(state, *args, **kwargs)

        with shadowed(self.wrapper, load_state_dict=load_if_saved):
            yield found

    def inner_hooks(self) -> Hooks:
        scan = points.OPTIMIZER_STEP.on(_read_along_with_scan, only=HalfAdapter)
        return [*super().inner_hooks(), scan, points.HALF_NORM.on(_reach_verdict)]

    def reading_along(self) -> AbstractContextManager[None]:
        """These wrappers read the norm themselves. They also read each gradient's sum, and we take the last over."""
        checker = vars(self.wrapper).get("overflow_checker")
        if not self.step.has_question or checker is None or script_overrides(checker, "_has_inf_or_nan"):
            return nullcontext()
        scan = checker._has_inf_or_nan
        # The scan ends at the first overflow, and a skipped step needs no answer.
        gradients = (it.grad for it in reversed(self.parameters()) if it.grad is not None and not it.grad.is_sparse)
        address = next((each.data_ptr() for each in gradients), None)

        def is_bad(gradient: Tensor, index: int) -> object:
            if not self.step.has_question or gradient.is_sparse or gradient.data_ptr() != address:
                return scan(gradient, index)
            return not math.isfinite(self.step.read([sum_of_squares([gradient])])[0])

        return shadowed(checker, _has_inf_or_nan=is_bad)

    def parameter_groups(self) -> list[list[Tensor]]:
        return self.wrapper.fp16_groups

    def _agreed_norm(self, scaled_norm: float) -> float:
        # Finite fp16 values cannot overflow the norm. bf16 ones can, on one rank alone if they are its own.
        ranks_may_differ = self.engine.has_experts or not self.engine.reduces_gradients
        if self.engine.raw.bfloat16_enabled() and ranks_may_differ:
            return math.inf if parallel.on_any_rank(self.engine, math.isinf(scaled_norm)) else scaled_norm
        return scaled_norm

    def _tidy_up(self) -> None:
        self.clear_gradients()
        for master in self.masters():
            master.grad = None

    def final_gradients(self) -> list[Gradient]:
        """FP16_Optimizer moves the gradients to its master weights before it takes the norm."""
        own = [Gradient(param, param.grad) for param in self.parameters() if param.grad is not None]
        return own or self.received_gradients()


def _read_along_with_scan(step: Call, adapter: HalfAdapter) -> object:
    with adapter.reading_along():
        return step.proceed()


def _reach_verdict(combine: CombineNorms, adapter: HalfAdapter) -> object:
    adapter.leave_if_skipped(parallel.combine_norms(adapter.step.read(combine.norms)))
    return combine.proceed()


class FusedAdapter(HalfAdapter):
    family = Family.FUSED

    @property
    def may_return_early(self) -> bool:
        """The flag behind the early return sits on the wrapper itself from 0.17.6 to 0.18.5."""
        return bool(vars(self.wrapper).get("use_grad_scaling")) and not self.wrapper.fused_adam_legacy

    def scan_for_overflow(self) -> bool:
        with_gradient = [param for param in self.parameters() if param.grad is not None]
        with self.reading_along():
            return bool(self.wrapper.overflow_checker.has_overflow(with_gradient))

    def scan_answered(self, overflow: bool) -> AbstractContextManager[None]:
        return shadowed(self.wrapper.overflow_checker, has_overflow=lambda *args, **kwargs: overflow)

    def overflow_branch_bypassed(self) -> AbstractContextManager[None]:
        return shadowed(self.wrapper, use_grad_scaling=False)

    def supply_timers(self) -> bool:
        """Returns whether the wrapper had none."""
        from deepspeed.utils.timer import NoopTimer

        missing = self.wrapper.timers is None
        if missing:
            self.wrapper.timers = self.engine.raw.timers if self.engine.raw.wall_clock_breakdown() else NoopTimer()
        return missing

    def _tidy_up(self) -> None:
        super()._tidy_up()
        if vars(self.wrapper).get("flatten_grad_norm_mask_list"):
            self.wrapper.has_executed_step = True  # Otherwise the next step appends the masks again.
        name = sys.modules[FUSED.module].COMPUTE_NORM_TIMER
        timer = getattr(self.wrapper.timers, "timers", {}).get(name)
        if timer is not None and timer.started_:
            timer.stop()

    def masters(self) -> list[Tensor]:
        return list(self.wrapper.fp32_groups_flat)

    def _slice_masters(self) -> Iterator[MasterSlice]:
        for index, (params, master) in enumerate(zip(self.parameter_groups(), self.wrapper.fp32_groups_flat)):
            start = 0
            for param in params:
                yield MasterSlice(param, index, master, start, param.numel(), 0)
                start += param.numel()


class UnfusedAdapter(HalfAdapter):
    family = Family.UNFUSED
    has_flat_masters = False

    @property
    def norms_in_a_step(self) -> int:
        """From 0.20.4, it takes a norm for each group even where a patch has the whole norm."""
        return len(self.parameter_groups()) if hasattr(self.wrapper, "_shared_grads_norm") else 1

    def discard_gradients(self, params: list[Tensor]) -> None:
        if self.engine.raw.mpu is None:
            return
        # A group with no gradient at all would leave out a collective that the other stages take part in.
        for group in filter(None, self.parameter_groups()):
            if all(param.grad is None for param in group):
                smallest = min(group, key=torch.numel)
                smallest.grad = torch.zeros_like(smallest)

    def _slice_masters(self) -> Iterator[MasterSlice]:
        for index, (params, masters) in enumerate(zip(self.parameter_groups(), self.wrapper.fp32_groups)):
            for param, master in zip(params, masters):
                yield MasterSlice(param, index, master, 0, param.numel(), 0)
