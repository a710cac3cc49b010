"""Adapts BF16_Optimizer, which has bf16 weights, whole fp32 gradients on every rank, and partitioned master weights."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

from ...run_info import Family, Role
from ...step import Gradient
from ...utils.introspection import is_user_code
from ...utils.shadow import shadowed
from ...utils.tensors import sum_of_squares
from ...utils.types import Tensor
from .. import parallel
from ..hooks import Call, Hooks, points
from .adapter import MasterSlice
from .early_exit import EarlyExitAdapter


class Bf16Adapter(EarlyExitAdapter):
    family = Family.BF16
    partitioned = True
    _places: dict[int, tuple[int, int]] | None = None  # By id, it has each parameter's group and its index in that.

    @property
    def has_own_clipping(self) -> bool:
        return is_user_code(sys.modules["deepspeed.runtime.bf16_optimizer"].clip_tensors_by_global_norm)

    def count_every_gradient(self) -> None:
        """Marks all gradients as present, so that none is left out of the norm."""
        flags = self.wrapper.fp32_groups_has_gradients
        if not all(map(all, flags)):
            flags[:] = [[True] * len(group) for group in flags]

    @property
    def has_sums(self) -> bool:
        return any(map(any, self.wrapper.fp32_groups_has_gradients))

    def without_local_gradient(self) -> list[Tensor]:
        in_sum = (flag for group in self.wrapper.fp32_groups_has_gradients for flag in group)
        return [param for param, flag in zip(self.parameters(), in_sum) if not flag and param.grad is None]

    def drop_left_gradients(self) -> None:
        """Before 0.16.5, a step leaves the bf16 gradients. The next backward zeroes them, and counts them as new."""
        for param in self.parameters():
            if param.grad is not None:
                self.clear_gradient(param)

    def cleared_only_now(self) -> AbstractContextManager[None]:
        """Clears the previous backward's bf16 gradients now, and not again inside the block."""
        if not hasattr(self.wrapper, "backward_prologue"):
            return nullcontext()  # Before 0.18.3, optimizer.backward does just that.
        self.wrapper.backward_prologue()
        return shadowed(self.wrapper, backward_prologue=lambda *args, **kwargs: None)

    def clear_gradient(self, param: Tensor) -> None:
        if param.grad is not None and vars(self.wrapper).get("graph_harvesting"):
            param.grad.zero_()  # A captured graph needs its address.
        else:
            param.grad = None

    def fold_before_reducing(self) -> AbstractContextManager[None]:
        """Adds this backward's gradients to the fp32 sum now, and not again inside the block."""
        if not hasattr(self.wrapper, "backward_epilogue"):
            return nullcontext()  # Before 0.18.3, optimizer.backward has done it.
        self.wrapper.backward_epilogue()
        return shadowed(self.wrapper, backward_epilogue=lambda *args, **kwargs: None)

    def sums_to_reduce(self) -> list[Tensor] | None:
        """Returns the fp32 sums on releases whose engine does not ask for them, and else None."""
        gradients = self.wrapper.get_grads_for_reduction()
        return gradients if isinstance(gradients, list) else None

    def uncounted_sums(self) -> set[int]:
        return set() if self.may_hold_micro_batches else {id(it) for it in self.parameters() if it.requires_grad}

    def sum_of(self, param: object) -> Tensor | None:
        """Returns its fp32 gradient, or None if it is no parameter of this optimizer's."""
        if self._places is None:
            groups = enumerate(self.parameter_groups())
            self._places = {id(it): (group, index) for group, params in groups for index, it in enumerate(params)}
        place = self._places.get(id(param))
        return None if place is None else self.wrapper.fp32_groups_gradients[place[0]][place[1]]

    def _drop_sums(self) -> None:
        self.wrapper.clear_hp_grads()

    def discard_gradients(self, params: list[Tensor]) -> None:
        unwanted = set(params)
        for gradient in self.final_gradients():
            if gradient.param in unwanted:
                gradient.values.zero_()

    def editable_gradients(self, reduced: bool) -> list[Gradient]:
        return [*super().editable_gradients(reduced), *self.final_gradients()]

    def inner_hooks(self) -> Hooks:
        # The verdict needs the last norm that the step computes.
        point = points.BF16_MOE_NORM if vars(self.wrapper).get("has_moe_layers") else points.BF16_DENSE_NORM
        return [*super().inner_hooks(), point.on(_reach_verdict)]

    def _agreed_norm(self, scaled_norm: float) -> float:
        if Role.EQUAL_NORMS not in self.roles_disabled and not self.tensor_parallel:
            return scaled_norm
        # The norm leaves out replicated parameters on all but the first tensor-parallel rank.
        local = sum_of_squares(self.wrapper.fp32_groups_gradients_flat)
        is_bad = ~local.isfinite() | math.isinf(scaled_norm)
        return math.inf if parallel.on_any_rank(self.engine, is_bad) else scaled_norm

    def _tidy_up(self) -> None:
        self.wrapper.clear_hp_grads()
        self.wrapper.clear_lp_grads()

    def final_gradients(self) -> list[Gradient]:
        sums = (each for group in self.wrapper.fp32_groups_gradients for each in group)
        return list(map(Gradient, self.parameters(), sums))

    def parameter_groups(self) -> list[list[Tensor]]:
        return self.wrapper.bf16_groups

    def own_weights(self) -> list[Tensor]:
        return self._own_partitions(self.wrapper.bf16_groups_flat)

    def rejoin_weights(self) -> None:
        for params, flat in zip(self.parameter_groups(), self.wrapper.bf16_groups_flat):
            self.wrapper._update_storage_to_flattened_tensor(params, flat)

    def masters(self) -> list[Tensor]:
        return list(self.wrapper.fp32_groups_flat_partition)

    def _slice_masters(self) -> Iterator[MasterSlice]:
        return self._slice_partitions(self.parameter_groups(), self.wrapper.bf16_groups_flat)


def _reach_verdict(measure: Call, adapter: Bf16Adapter) -> object:
    norm = measure.proceed()
    adapter.leave_if_skipped(parallel.combine_norms(adapter.step.read([norm])))
    return norm
