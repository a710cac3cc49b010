"""Half precision without ZeRO: FP16_Optimizer ("fused") and FP16_UnfusedOptimizer. From 0.17.6 they take bf16 too."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from ..facts import Family
from . import parallel
from .adapter import MasterSlice, OptimizerAdapter
from .call import Call, Hooks
from .lazy import torch
from .seams import FUSED, Seam
from .shadow import shadowed
from .tensors import as_floats


class HalfAdapter(OptimizerAdapter):
    @property
    def scaler(self) -> Any:
        """The object that holds cur_scale, which moved in 0.18.6."""
        return vars(self.optimizer).get("loss_scale_config", self.optimizer)

    @property
    def loss_scale(self) -> float:
        return float(self.scaler.cur_scale)

    @property
    def lowest_loss_scale(self) -> float | None:
        return float(self.scaler.min_loss_scale) if getattr(self.scaler, "dynamic_loss_scale", False) else None

    def loss_scale_hidden(self) -> AbstractContextManager[None]:
        """Inside, DeepSpeed sees a loss scale of 1."""
        return shadowed(self.scaler, cur_scale=1.0)

    def turn_off_loss_scale(self) -> bool:
        """Returns whether there was one."""
        had_scale = self.loss_scale != 1
        self.scaler.cur_scale, self.scaler.dynamic_loss_scale = 1.0, False
        return had_scale

    def checkpointed_like_fp16(self) -> AbstractContextManager[None]:
        """Inside, the engine keeps this wrapper's state in the model's file, and looks for no ZeRO files."""
        return shadowed(self.engine, bfloat16_enabled=lambda: False, zero_optimization=lambda: False)

    def copy_weights_to_masters(self) -> None:
        for piece in self.master_slices:
            master = piece.of(piece.master)
            master.copy_(piece.param.detach().reshape(master.shape))

    def whole_norm(self) -> float:
        """The scaled norm over all ranks' parts of the model, in DeepSpeed's notation: -1 if it is bad."""
        norm = parallel.global_norm(self.engine, self.pending_gradients())
        return norm if math.isfinite(norm) else -1.0

    def update_scale(self, overflow: bool) -> None:
        self.optimizer._update_scale(overflow)

    def step_is_bad(self) -> bool:
        """The same answer on every rank, once the norm is known."""
        bad = self.skipped or self.norm_is_bad
        # Finite fp16 values cannot overflow the norm. bf16 ones can, on one rank alone if they are its own.
        ranks_may_differ = self.engine.has_moe_layers or not parallel.gradients_are_reduced(self.engine)
        return parallel.on_any_rank(self.engine, bad) if self.engine.bfloat16_enabled() and ranks_may_differ else bad

    def abandon_step(self) -> None:
        """Tidies up after a step that was left between its norm and its update."""
        self.optimizer.zero_grad()
        for group in self.inner.param_groups:
            for master in group["params"]:
                master.grad = None

    def observers(self) -> Hooks:
        return {Seam.HALF_NORM: _note_norm}

    def parameter_groups(self) -> list[list[Any]]:
        return self.optimizer.fp16_groups


def _note_norm(combine: Call, optimizer: HalfAdapter) -> object:
    optimizer.scaled_norm = parallel.combine_norms(as_floats(combine.first))
    return combine.proceed()


class FusedAdapter(HalfAdapter):
    family = Family.FUSED

    @property
    def may_return_early(self) -> bool:
        """The flag behind the early return sits on the wrapper itself from 0.17.6 to 0.18.5."""
        return bool(vars(self.optimizer).get("use_grad_scaling")) and not self.optimizer.fused_adam_legacy

    def scan_for_overflow(self) -> bool:
        with_gradient = [param for param in self.parameters() if param.grad is not None]
        return bool(self.optimizer.overflow_checker.has_overflow(with_gradient))

    def scan_answered(self, overflow: bool) -> AbstractContextManager[None]:
        return shadowed(self.optimizer.overflow_checker, has_overflow=lambda *args, **kwargs: overflow)

    def overflow_branch_bypassed(self) -> AbstractContextManager[None]:
        return shadowed(self.optimizer, use_grad_scaling=False)

    def supply_timers(self) -> bool:
        """Returns whether the wrapper had none."""
        from deepspeed.utils.timer import NoopTimer

        missing = self.optimizer.timers is None
        if missing:
            self.optimizer.timers = self.engine.timers if self.engine.wall_clock_breakdown() else NoopTimer()
        return missing

    def abandon_step(self) -> None:
        super().abandon_step()
        if vars(self.optimizer).get("flatten_grad_norm_mask_list"):
            self.optimizer.has_executed_step = True  # or the next step appends the masks again
        name = sys.modules[FUSED.module].COMPUTE_NORM_TIMER
        timer = getattr(self.optimizer.timers, "timers", {}).get(name)
        if timer is not None and timer.started_:
            timer.stop()

    def masters(self) -> list[Any]:
        return list(self.optimizer.fp32_groups_flat)

    def _slice_masters(self) -> Iterator[MasterSlice]:
        for index, (params, master) in enumerate(zip(self.parameter_groups(), self.optimizer.fp32_groups_flat)):
            start = 0
            for param in params:
                yield MasterSlice(param, index, master, start, param.numel(), 0)
                start += param.numel()


class UnfusedAdapter(HalfAdapter):
    family = Family.UNFUSED

    def discard_gradients(self, params: list[Any]) -> None:
        if self.engine.mpu is None:
            return
        # A group with no gradient at all would leave out a collective that the other stages take part in.
        for group in filter(None, self.parameter_groups()):
            if all(param.grad is None for param in group):
                smallest = min(group, key=torch.numel)
                smallest.grad = torch.zeros_like(smallest)

    def _slice_masters(self) -> Iterator[MasterSlice]:
        for index, (params, masters) in enumerate(zip(self.parameter_groups(), self.optimizer.fp32_groups)):
            for param, master in zip(params, masters):
                yield MasterSlice(param, index, master, 0, param.numel(), 0)
