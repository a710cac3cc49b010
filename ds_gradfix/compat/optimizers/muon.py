"""Muon as plain PyTorch runs it: the gradient is reduced, unscaled and clipped, and only then orthogonalised.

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
from ..hooks.call import positional_names
from .adapter import MasterSlice, OptimizerAdapter, full_size

_KERNELS = "deepspeed.runtime.zero.muon.original_muon"
_OPTIMIZER = "deepspeed.runtime.zero.muon.muon_optimizer"
_MOMENTUM = "momentum_buffer"


def is_deepspeeds(inner: Any) -> bool:
    """By the step that runs. Other Muons orthogonalise by themselves."""
    return getattr(inspect.unwrap(type(inner).step), "__module__", None) == _OPTIMIZER


def orthogonalises_by_itself(adapter: OptimizerAdapter) -> bool:
    """As newer releases do outside ZeRO, after the clipping."""
    if adapter.family is Family.BF16:
        return hasattr(adapter.wrapper, "_prepare_muon_updates")
    return not adapter.partitioned and "muon_update" in inspect.unwrap(type(adapter.inner).step).__code__.co_names


@contextmanager
def flags_lowered(adapter: OptimizerAdapter) -> Iterator[None]:
    """Inside, ZeRO-1/2 takes Muon's matrices for ordinary parameters."""
    flagged = [param for param in adapter.parameters() if getattr(param, "use_muon", False)]
    for param in flagged:
        param.use_muon = False
    try:
        yield
    finally:
        for param in flagged:
            param.use_muon = True


@dataclass
class _Matrix:
    param: Any
    piece: MasterSlice | None  # this rank's
    is_split: bool  # between ranks

    @property
    def shape(self) -> Any:
        return getattr(self.param, "ds_shape", self.param.shape)

    @property
    def gradient(self) -> Any:
        assert self.piece is not None
        return self.piece.of(self.piece.master.grad)

    def padded(self, part: Any, dtype: Any) -> Any:
        """The whole matrix, with zeros for the other ranks' parts."""
        whole = torch.zeros(full_size(self.param), dtype=dtype, device=accelerator().current_device_name())
        if self.piece is not None:
            whole.narrow(0, self.piece.param_start, self.piece.length).copy_(part.reshape(-1))
        return whole

    def take_update(self, whole: Any) -> None:
        if self.piece is not None:
            part = whole.reshape(-1).narrow(0, self.piece.param_start, self.piece.length)
            self.gradient.copy_(part.view(self.gradient.shape))


class Orthogonaliser:
    """Of one engine."""

    def __init__(self) -> None:
        self._matrices: dict[Any, list[_Matrix]] = {}  # by master

    def replace_gradients(self, adapter: OptimizerAdapter) -> None:
        """At the inner step, for the masters that it is about to step."""
        for group in adapter.inner.param_groups:
            for master in group["params"] if group.get("use_muon") else ():
                if master.grad is None:
                    master.grad = torch.zeros_like(master)
                if master not in self._matrices:
                    self._matrices[master] = _find_matrices(adapter, master)
                _MasterUpdate(adapter, group, master, self._matrices[master]).run()


def _index_of(adapter: OptimizerAdapter, master: Any) -> int:
    return next(index for index, each in enumerate(adapter.masters()) if each is master)


def _find_matrices(adapter: OptimizerAdapter, master: Any) -> list[_Matrix]:
    """The same list on every rank that shares the master."""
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
    def __init__(self, adapter: OptimizerAdapter, group: dict[str, Any], master: Any, matrices: list[_Matrix]) -> None:
        self.group, self.master, self.matrices = group, master, matrices
        self.ranks = adapter.partition_group(_index_of(adapter, master)) if adapter.partitioned else None
        self.keeps_whole = adapter.family is Family.ZERO12 and not adapter.wrapper.cpu_offload
        self.momentum = self._find_momentum(adapter)

    def _find_momentum(self, adapter: OptimizerAdapter) -> Any:
        wrapper, master, state = adapter.wrapper, self.master, adapter.inner.state[self.master]
        dtype = master.dtype
        if self.keeps_whole:
            dtype = wrapper.gradient_accumulation_dtype
        elif adapter.family is Family.ZERO3:
            dtype = wrapper.communication_data_type
        if dtype == torch.float16:  # an unscaled gradient underflows in it
            dtype = torch.float32
        if _MOMENTUM not in state:
            size = sum(full_size(each.param) for each in self.matrices if each.piece)
            state[_MOMENTUM] = master.new_zeros(size if self.keeps_whole else master.shape, dtype=dtype)
        if state[_MOMENTUM].dtype != dtype:  # a load casts it to the master's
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
            whole = matrix.padded(matrix.piece and matrix.gradient, dtype)
            dist.all_reduce(whole, group=self.ranks)
            if matrix.piece is not None:
                joined[matrix.param] = whole
        for matrix in (each for each in self.matrices if each.piece is not None):
            gradient = joined.pop(matrix.param) if matrix.is_split else matrix.gradient.to(dtype, copy=True)
            momentum = self.momentum.narrow(0, start, gradient.numel()).view(matrix.shape)
            start += gradient.numel()
            matrix.take_update(self._update(matrix, gradient.view(matrix.shape), momentum, self.group["momentum"]))

    def _with_momentum(self, matrix: _Matrix) -> Any:
        """Nesterov's, for this rank's part alone, since it goes element by element."""
        assert matrix.piece is not None
        beta, momentum = self.group["momentum"], matrix.piece.of(self.momentum)
        gradient = matrix.gradient.to(momentum.device, momentum.dtype)
        momentum.lerp_(gradient, 1 - beta)
        return gradient.lerp(momentum, beta)

    def _share_out(self, matrices: Sequence[_Matrix]) -> None:
        """At most one to a rank."""
        dtype, own, place = self.momentum.dtype, None, dist.get_rank(self.ranks)
        owners = [dist.get_global_rank(self.ranks, index) for index in range(len(matrices))]
        for index, matrix in enumerate(matrices):
            whole = matrix.padded(matrix.piece and self._with_momentum(matrix), dtype)
            dist.reduce(whole, owners[index], group=self.ranks)
            own = whole if index == place else own
        if own is not None:
            own.copy_(self._orthogonalised(matrices[place], own.view(matrices[place].shape)).reshape(-1))
        for index, matrix in enumerate(matrices):
            whole = own if index == place else torch.empty_like(whole).resize_(full_size(matrix.param))
            dist.broadcast(whole, owners[index], group=self.ranks)
            matrix.take_update(whole)

    def _orthogonalised(self, matrix: _Matrix, whole: Any) -> Any:
        return self._update(matrix, whole, torch.zeros_like(whole), 0.0)

    def _update(self, matrix: _Matrix, gradient: Any, momentum: Any, beta: float) -> Any:
        if gradient.dim() < 2:  # a script has put it into Muon's group
            return gradient
        options = {
            "ns_method": self.group.get("ns_method", "gram"),
            "is_expert_group": getattr(matrix.param, "is_expert_group", False),
            "num_heads": getattr(matrix.param, "muon_num_heads", None),
        }
        kernel = _kernel()
        known = positional_names(inspect.unwrap(kernel))
        return kernel(gradient, momentum, beta, **{key: value for key, value in options.items() if key in known})


def _kernel() -> Callable[..., Any]:
    """Compiled for a second shape, the older ones cut the aspect ratio to an integer. Newton-Schulz stays compiled."""
    module = sys.modules[_KERNELS]
    return module.muon_update if hasattr(module, "_aspect_ratio_scale") else inspect.unwrap(module.muon_update)
