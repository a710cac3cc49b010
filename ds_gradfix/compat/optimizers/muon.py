"""Runs Muon as plain PyTorch does: the gradient is reduced, unscaled and clipped, and only then orthogonalised.

The momentum stays where the release keeps it, and in its layout, so that checkpoints load with and without the plugin.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ...run_info import Family
from ...utils.lazy import accelerator, dist, torch
from ...utils.types import Dtype, Optimizer, Tensor
from ..hooks.call import positional_names
from .adapter import MasterSlice, OptimizerAdapter, full_size

_KERNELS = "deepspeed.runtime.zero.muon.original_muon"
_OPTIMIZER = "deepspeed.runtime.zero.muon.muon_optimizer"
_MOMENTUM = "momentum_buffer"


def is_deepspeeds(inner: Optimizer) -> bool:
    """Goes by the step() that runs. Other libraries' Muon optimizers orthogonalise by themselves."""
    return getattr(inspect.unwrap(type(inner).step), "__module__", None) == _OPTIMIZER


def orthogonalises_by_itself(adapter: OptimizerAdapter) -> bool:
    """Outside ZeRO, newer releases already orthogonalise after the clipping."""
    if adapter.family is Family.BF16:
        return hasattr(adapter.wrapper, "_prepare_muon_updates")
    return not adapter.partitioned and "muon_update" in inspect.unwrap(type(adapter.inner).step).__code__.co_names


@contextmanager
def flags_lowered(adapter: OptimizerAdapter) -> Iterator[None]:
    """Makes ZeRO-1/2 take Muon's matrices for ordinary parameters."""
    flagged: list[Any] = [param for param in adapter.parameters() if getattr(param, "use_muon", False)]
    for param in flagged:
        param.use_muon = False
    try:
        yield
    finally:
        for param in flagged:
            param.use_muon = True


@dataclass
class _Matrix:
    param: Tensor
    piece: MasterSlice | None  # This is None if this rank has no part of the matrix.
    is_split: bool  # Several ranks have a part.

    @property
    def shape(self) -> Sequence[int]:
        return getattr(self.param, "ds_shape", self.param.shape)

    @property
    def gradient(self) -> Tensor:
        assert self.piece is not None
        return self.piece.gradient

    def padded(self, part: Tensor | None, dtype: Dtype) -> Tensor:
        """Returns the whole matrix, flat, with zeros for the other ranks' parts."""
        whole = torch.zeros(full_size(self.param), dtype=dtype, device=accelerator().current_device_name())
        if self.piece is not None and part is not None:
            whole.narrow(0, self.piece.param_start, self.piece.length).copy_(part.reshape(-1))
        return whole

    def take_update(self, whole: Tensor) -> None:
        if self.piece is not None:
            part = whole.reshape(-1).narrow(0, self.piece.param_start, self.piece.length)
            self.gradient.copy_(part.view(self.gradient.shape))


class Orthogonaliser:
    """Replaces the gradients of one engine's Muon groups with their orthogonalised updates."""

    def __init__(self) -> None:
        self._matrices: dict[Tensor, list[_Matrix]] = {}  # The keys are the masters.

    def replace_gradients(self, adapter: OptimizerAdapter) -> None:
        """Call this at the inner step. It acts on the masters that are about to be stepped."""
        for group in adapter.inner.param_groups:
            for master in group["params"] if group.get("use_muon") else ():
                if master.grad is None:
                    master.grad = torch.zeros_like(master)
                if master not in self._matrices:
                    self._matrices[master] = _find_matrices(adapter, master)
                _MasterUpdate(adapter, group, master, self._matrices[master]).run()


def _index_of(adapter: OptimizerAdapter, master: Tensor) -> int:
    return next(index for index, each in enumerate(adapter.masters()) if each is master)


def _find_matrices(adapter: OptimizerAdapter, master: Tensor) -> list[_Matrix]:
    """Every rank that shares the master gets the same matrices, in the same order."""
    pieces = {piece.param: piece for piece in adapter.master_slices if piece.master is master}
    if not adapter.partitioned:
        return [_Matrix(param, piece, False) for param, piece in pieces.items()]
    index = _index_of(adapter, master)
    # ZeRO-1/2 lays its momentum out in the order of the flat buffer.
    params = vars(adapter.wrapper).get("round_robin_bit16_groups", adapter.parameter_groups())[index]
    partial = [param in pieces and pieces[param].length < full_size(param) for param in params]
    split = torch.tensor(partial, dtype=torch.int32, device=accelerator().current_device_name())
    dist.all_reduce(split, group=adapter.partition_group(index))
    return [_Matrix(param, pieces.get(param), bool(flag)) for param, flag in zip(params, split.tolist())]


class _MasterUpdate:
    def __init__(
        self, adapter: OptimizerAdapter, group: dict[str, Any], master: Tensor, matrices: list[_Matrix]
    ) -> None:
        self.group, self.master, self.matrices = group, master, matrices
        self.ranks = adapter.partition_group(_index_of(adapter, master)) if adapter.partitioned else None
        self.keeps_whole = adapter.family is Family.ZERO12 and not adapter.wrapper.cpu_offload
        self.momentum = self._find_momentum(adapter)

    def _find_momentum(self, adapter: OptimizerAdapter) -> Tensor:
        wrapper, master, state = adapter.wrapper, self.master, adapter.inner.state[self.master]
        dtype = master.dtype
        if self.keeps_whole:
            dtype = wrapper.gradient_accumulation_dtype
        elif adapter.family is Family.ZERO3:
            dtype = wrapper.communication_data_type
        if dtype == torch.float16:  # An unscaled gradient underflows in fp16.
            dtype = torch.float32
        if _MOMENTUM not in state:
            size = sum(full_size(each.param) for each in self.matrices if each.piece)
            state[_MOMENTUM] = master.new_zeros(size if self.keeps_whole else master.shape, dtype=dtype)
        if state[_MOMENTUM].dtype != dtype:  # A load casts it to the master's dtype.
            state[_MOMENTUM] = state[_MOMENTUM].to(dtype)
        return state[_MOMENTUM]

    def run(self) -> None:
        if self.keeps_whole:
            return self._with_whole_momenta()
        dtype, device = self.momentum.dtype, accelerator().current_device_name()
        for matrix in self.matrices:
            if matrix.piece is not None and not matrix.is_split:
                whole = self._with_momentum(matrix).to(device, dtype).reshape(matrix.shape)
                matrix.take_update(self._orthogonalised(matrix, whole))
        split = [each for each in self.matrices if each.is_split]
        size = dist.get_world_size(self.ranks) if split else 1
        for first in range(0, len(split), size):
            self._share_out(split[first : first + size])

    def _with_whole_momenta(self) -> None:
        """Each rank that holds a part of a matrix keeps all of its momentum, and computes all of its update."""
        dtype, start = self.momentum.dtype, 0
        # All exchanges come first, or each rank would wait for its neighbour's computing.
        joined = {}
        for matrix in (each for each in self.matrices if each.is_split):
            whole = matrix.padded(matrix.gradient if matrix.piece else None, dtype)
            dist.all_reduce(whole, group=self.ranks)
            if matrix.piece is not None:
                joined[matrix.param] = whole
        for matrix in (each for each in self.matrices if each.piece is not None):
            gradient = joined.pop(matrix.param) if matrix.is_split else matrix.gradient.to(dtype, copy=True)
            momentum = self.momentum.narrow(0, start, gradient.numel()).view(matrix.shape)
            start += gradient.numel()
            matrix.take_update(self._update(matrix, gradient.view(matrix.shape), momentum, self.group["momentum"]))

    def _with_momentum(self, matrix: _Matrix) -> Tensor:
        """Applies Nesterov's momentum to this rank's part alone, which works since it goes element by element."""
        assert matrix.piece is not None
        beta, momentum = self.group["momentum"], matrix.piece.of(self.momentum)
        gradient = matrix.gradient.to(momentum.device, momentum.dtype)
        momentum.lerp_(gradient, 1 - beta)
        return gradient.lerp(momentum, beta)

    def _share_out(self, matrices: Sequence[_Matrix]) -> None:
        """Sends each matrix to a rank of its own, which orthogonalises it for all."""
        dtype, own, place = self.momentum.dtype, None, dist.get_rank(self.ranks)
        owners = [dist.get_global_rank(self.ranks, index) for index in range(len(matrices))]
        for index, matrix in enumerate(matrices):
            whole = matrix.padded(self._with_momentum(matrix) if matrix.piece else None, dtype)
            dist.reduce(whole, owners[index], group=self.ranks)
            own = whole if index == place else own
        if own is not None:
            own.copy_(self._orthogonalised(matrices[place], own.view(matrices[place].shape)).reshape(-1))
        for index, matrix in enumerate(matrices):
            whole = own if own is not None and index == place else whole.new_empty(full_size(matrix.param))
            dist.broadcast(whole, owners[index], group=self.ranks)
            matrix.take_update(whole)

    def _orthogonalised(self, matrix: _Matrix, whole: Tensor) -> Tensor:
        return self._update(matrix, whole, torch.zeros_like(whole), 0.0)

    def _update(self, matrix: _Matrix, gradient: Tensor, momentum: Tensor, beta: float) -> Tensor:
        if gradient.dim() < 2:  # A script has put a vector into Muon's group.
            return gradient
        options = {
            "ns_method": self.group.get("ns_method", "gram"),
            "is_expert_group": getattr(matrix.param, "is_expert_group", False),
            "num_heads": getattr(matrix.param, "muon_num_heads", None),
        }
        kernel = _kernel()
        known = positional_names(inspect.unwrap(kernel))
        return kernel(gradient, momentum, beta, **{key: value for key, value in options.items() if key in known})


def _kernel() -> Callable[..., Tensor]:
    """Older kernels cut the aspect ratio to an integer once they are compiled for a second shape.

    So we call those uncompiled. The Newton-Schulz iteration inside them stays compiled.
    """
    module = sys.modules[_KERNELS]
    return module.muon_update if hasattr(module, "_aspect_ratio_scale") else inspect.unwrap(module.muon_update)
