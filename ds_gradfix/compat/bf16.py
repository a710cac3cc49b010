"""BF16_Optimizer: bf16 weights, whole fp32 gradients on every rank, and partitioned master weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..facts import Family
from . import parallel
from .adapter import MasterSlice, OptimizerAdapter, slices_of_partition
from .call import Call, Hooks
from .lazy import dist
from .seams import Seam
from .shadow import shadowed
from .tensors import sum_of_squares


class Bf16Adapter(OptimizerAdapter):
    family = Family.BF16
    partitioned = True

    @property
    def norm_seam(self) -> Seam:
        """Where the step's final norm is computed."""
        return Seam.BF16_MOE_NORM if vars(self.optimizer).get("has_moe_layers") else Seam.BF16_DENSE_NORM

    def count_every_gradient(self) -> bool:
        """Marks all gradients as present. Returns whether this rank had left any out."""
        flags = self.optimizer.fp32_groups_has_gradients
        left_out = not all(map(all, flags))
        if left_out:
            flags[:] = [[True] * len(group) for group in flags]
        return left_out

    def cleared_only_now(self) -> AbstractContextManager[None]:
        """Clears the previous backward's bf16 gradients now, and not again inside the block."""
        if not hasattr(self.optimizer, "backward_prologue"):
            return nullcontext()  # before 0.18.3, optimizer.backward does just that
        self.optimizer.backward_prologue()
        return shadowed(self.optimizer, backward_prologue=lambda *args, **kwargs: None)

    def clear_gradient(self, param: Any) -> None:
        if param.grad is not None and vars(self.optimizer).get("graph_harvesting"):
            param.grad.zero_()  # a captured graph needs its address
        else:
            param.grad = None

    def fold_before_reducing(self) -> AbstractContextManager[None]:
        """Adds this backward's gradients to the fp32 sum now, and not again inside the block."""
        if not hasattr(self.optimizer, "backward_epilogue"):
            return nullcontext()  # before 0.18.3, optimizer.backward has done it
        self.optimizer.backward_epilogue()
        return shadowed(self.optimizer, backward_epilogue=lambda *args, **kwargs: None)

    def sums_to_reduce(self) -> list[Any] | None:
        """The fp32 sums, on releases whose engine does not know to ask for them."""
        gradients = self.optimizer.get_grads_for_reduction()
        return gradients if isinstance(gradients, list) else None

    def step_is_bad(self, norms_agree: bool = True) -> bool:
        """The same answer on every rank, once the norm is known."""
        if norms_agree and not self.tensor_parallel:
            return self.norm_is_bad
        # The norm leaves out replicated parameters on all but the first tensor-parallel rank.
        local = sum_of_squares(self.optimizer.fp32_groups_gradients_flat)
        return parallel.on_any_rank(self.engine, ~local.isfinite() | self.norm_is_bad)

    def abandon_step(self) -> None:
        self.optimizer.clear_hp_grads()
        self.optimizer.clear_lp_grads()

    def discard_gradients(self, params: list[Any]) -> None:
        unwanted = set(params)
        for param, gradient in self.pending_gradients():
            if param in unwanted:
                gradient.zero_()

    def pending_gradients(self) -> list[tuple[Any, Any]]:
        return list(zip(self.parameters(), (each for group in self.optimizer.fp32_groups_gradients for each in group)))

    def observers(self) -> Hooks:
        return {Seam.BF16_DENSE_NORM: _note_norm, Seam.BF16_MOE_NORM: _note_norm}

    def parameter_groups(self) -> list[list[Any]]:
        return self.optimizer.bf16_groups

    def masters(self) -> list[Any]:
        return list(self.optimizer.fp32_groups_flat_partition)

    def _slice_masters(self) -> Iterator[MasterSlice]:
        optimizer = self.optimizer
        for index, params in enumerate(self.parameter_groups()):
            flat, master = optimizer.bf16_groups_flat[index], optimizer.fp32_groups_flat_partition[index]
            rank = dist.get_rank(optimizer.real_dp_process_group[index])
            yield from slices_of_partition(params, index, flat, master, rank)


def _note_norm(measure: Call, optimizer: Bf16Adapter) -> object:
    norm = measure.proceed()
    optimizer.scaled_norm = parallel.combine_norms([float(norm)])
    return norm
