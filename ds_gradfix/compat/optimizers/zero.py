"""What the ZeRO optimizers have in common."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

from ...run_info import OptimizerKind
from ...step import Gradient
from ...utils.introspection import script_overrides
from ...utils.lazy import accelerator, torch
from ...utils.shadow import shadowed
from ...utils.tensors import as_floats, sum_of_squares
from ...utils.types import Tensor
from .. import parallel
from ..engine import Engine
from ..hooks import Call, Hooks, points
from ..hooks.calls import ScaleUpdate, Scan
from .adapter import MasterSlice, OptimizerAdapter, full_size

_LARGE_TENSOR = 2**22  # This many elements take 32 MiB in fp64.
_SUMMATION = 1e-4  # Two ways to sum one norm differ by less.


class ZeroAdapter(OptimizerAdapter):
    """ZeRO decides whether to skip before it computes the norm, and our rules need the norm first.

    So the adapter calls ZeRO's norm method early, and gives ZeRO the stored result when it asks.
    """

    partitioned = shards_gradients = True

    def __init__(self, engine: Engine, wrapper: Any) -> None:
        super().__init__(engine, wrapper)
        # These belong to the step that is under way.
        self._group_norms: list[Tensor | float] = []
        self._norm_result: Any = None  # DeepSpeed's norm method has returned this.
        self._scanned = False

    @property
    def loss_scale(self) -> float:
        return float(self.grad_scaler.get_scale() if self.grad_scaler_in_use else self.wrapper.loss_scale)

    @property
    def grad_scaler(self) -> torch.GradScaler | Any:
        """torch_autocast in fp16 scales the loss with PyTorch's GradScaler. Elsewhere this is None."""
        return vars(self.wrapper).get("torch_autocast_gradscaler")

    @property
    def grad_scaler_in_use(self) -> bool:
        """ZeRO-3 of some releases makes a scaler, and never scales the loss with it."""
        return getattr(self.grad_scaler, "_scale", None) is not None

    @property
    def lowest_loss_scale(self) -> float | None:
        if self.grad_scaler_in_use:
            return 1.0  # GradScaler has no minimum, but a scale below 1 no longer protects small gradients.
        return float(self.wrapper.loss_scaler.min_scale) if self.wrapper.dynamic_loss_scale else None

    @contextmanager
    def without_error_at_lowest_scale(self) -> Iterator[bool]:
        scaler = self.wrapper.loss_scaler
        raises = getattr(scaler, "raise_error_at_min_scale", False)
        with shadowed(scaler, raise_error_at_min_scale=False):
            yield raises and scaler.cur_scale == scaler.min_scale and 1 in (scaler.delayed_shift, scaler.cur_hysteresis)

    def drop_grad_scaler(self) -> None:
        self.wrapper.torch_autocast_gradscaler = None

    def grad_scaler_as_loss_scale(self) -> AbstractContextManager[None]:
        """Makes the step unscale by the GradScaler's factor itself, and leave the scaler alone."""
        scale = self.loss_scale
        return shadowed(
            self.wrapper, torch_autocast_gradscaler=None, custom_loss_scaler=True, external_loss_scale=scale
        )

    @property
    def at_boundary(self) -> bool:
        flag = self.wrapper.is_gradient_accumulation_boundary  # It is a method from 0.19.5.
        return bool(flag() if callable(flag) else flag)

    def boundary_set(self, value: bool) -> AbstractContextManager[None]:
        is_method = callable(self.wrapper.is_gradient_accumulation_boundary)
        return shadowed(self.wrapper, is_gradient_accumulation_boundary=(lambda: value) if is_method else value)

    def uncounted_sums(self) -> set[int]:
        return set() if self.may_hold_micro_batches else self.usage.reached or set()

    def complete_gradients(self) -> None:
        """Zeroes the gradients of unused parameters now, where DeepSpeed would do that only inside its step."""

    def key_of(self, param: Tensor) -> int:
        """Returns the parameter's number in DeepSpeed's tables."""
        return self.wrapper.get_param_id(param)

    def was_offloaded(self, param: Tensor) -> bool:
        """Says whether this step's gradient has reached the CPU."""
        return self.key_of(param) in self.wrapper.norm_for_param_grads

    @property
    def computes_norm(self) -> bool:
        return bool(vars(self.wrapper).get("compute_grad_norm", True))

    @property
    def can_start_clipping(self) -> bool:
        return super().can_start_clipping and self.computes_norm and not self.orthogonalises_early

    @cached_property
    def norm_sees_every_gradient(self) -> bool:
        """Says whether a NaN or inf anywhere is sure to spoil the norm, before anything else has consumed it.

        Tensor parallelism leaves replicated parameters out of the norm. Muon rewrites gradients before it.
        """
        return self.computes_norm and not self.tensor_parallel and self.kind is not OptimizerKind.MUON

    @cached_property
    def norm_is_costly(self) -> bool:
        """Stock spares the norm a step that has overflowed. In a large model, that saves memory and many kernels.

        Every rank must give the same answer, and a pipeline stage does not know the others' sizes.
        """
        sizes = map(full_size, self.parameters())
        return self.engine.is_pipeline or max(sizes, default=0) > _LARGE_TENSOR

    @property
    def has_own_scan(self) -> bool:
        """The script may have reasons of its own to skip a step."""
        return script_overrides(
            self.wrapper, "has_overflow_partitioned_grads_serial", "has_overflow_serial", "_has_inf_or_nan"
        )

    def pass_overflow_flag_to_norm(self) -> None:
        """With offload the norm is put together from stored ones, and safe_set_full_grad only raises this flag."""
        if not (self.offloads and vars(self.wrapper).get("local_overflow")):
            return
        norms = self.wrapper.norm_for_param_grads
        if all(map(math.isfinite, as_floats(list(norms.values())))):
            spoiled = sum_of_squares([]) + math.inf
            norms.update(dict.fromkeys(map(self.key_of, self.parameters()), spoiled))

    def store_offloaded_norms(self, params: Collection[Tensor]) -> bool:
        """Brings the stored norms in line with these parameters' gradients. Returns whether any was off."""
        norms, was_off = self.wrapper.norm_for_param_grads, False
        for piece in (each for each in self.master_slices if each.param in params) if params else ():
            norm, key = sum_of_squares([self._offloaded_gradient(piece)]).sqrt(), self.key_of(piece.param)
            if not math.isclose(float(norm), float(norms.get(key, 0)), rel_tol=_SUMMATION):
                norms[key], was_off = norm.to(norms.get(key, norm)), True
        return was_off

    def _read_norm(self) -> float:
        """Reads the norm from what DeepSpeed has returned, with one host sync."""
        # ZeRO-3 returns the groups' norms. ZeRO-1/2 returns their total, with the markers squared away.
        parts = self._norm_result if isinstance(self._norm_result, list) else [self._norm_result]
        values = self.step.read([*parts, *self._group_norms])
        marked = any(value < 0 for value in values)
        return parallel.combine_norms(values if marked else values[: len(parts)])

    def stock_norm_tensor(self) -> Tensor | None:
        """Where the first steps are skipped by our rules alone, DeepSpeed still has the 0.0 that it starts with."""
        stocks, step = super().stock_norm_tensor(), self.step
        if stocks is not None or not step.skipped or step.scales_loss or self.engine.reported_norm:
            return stocks
        norm = self._norm_result[0] if isinstance(self._norm_result, list) else self._norm_result
        return norm if torch.is_tensor(norm) and not self.sums_norms_on_host else None

    @property
    def sums_norms_on_host(self) -> bool:
        return False

    def discard_gradients(self, params: list[Tensor]) -> None:
        if self.offloads:
            # The gradient itself may be on its way to the CPU, or on disk. It is cleared at the inner step.
            for param in params:
                key = self.key_of(param)
                if key in self.wrapper.norm_for_param_grads:
                    self.wrapper.norm_for_param_grads[key] = self.wrapper.norm_for_param_grads[key].new_zeros(())
            return
        unwanted = set(params)
        for piece, gradient in self.reduced_gradients():
            if piece.param in unwanted:
                gradient.zero_()

    def reduced_gradients(self) -> Iterator[tuple[MasterSlice, Tensor]]:
        """Yields views of this rank's gradients between the backward and the update. It does not cover offload."""
        group = None
        for piece in self.master_slices:
            if piece.group != group:
                # The tensors of one group, end to end, are laid out like its master.
                group, tensors = piece.group, iter(self.wrapper.averaged_gradients.get(piece.group) or ())
                tensor, begin, end = None, 0, 0
            while end <= piece.start and (tensor := next(tensors, None)) is not None:
                begin, end = end, end + tensor.numel()
            if tensor is not None:
                whole = tensor.numel() == piece.length
                yield piece, tensor if whole else tensor.view(-1).narrow(0, piece.start - begin, piece.length)

    def editable_gradients(self, reduced: bool) -> list[Gradient]:
        own = super().editable_gradients(reduced)
        if not (reduced and self.offloads):
            return [*own, *self.final_gradients()] if reduced else own
        # A script can also set the gradient of a parameter that the backward has not reached.
        return [*own, *self._offloaded_gradients(self.master_slices)]

    def outer_hooks(self) -> Hooks:
        return [*super().outer_hooks(), points.UPDATE_SCALE.on(_reach_verdict, only=ZeroAdapter)]

    def inner_hooks(self) -> Hooks:
        return [
            *super().inner_hooks(),
            points.OVERFLOW_SCAN.on(_note_scan),
            points.ZERO_NORM.on(_measure_once),
            points.ZERO_GROUP_NORM.on(_note_group_norm),
        ]

    def _begin_step(self) -> None:
        super()._begin_step()
        self._group_norms, self._norm_result, self._scanned = [], None, False

    def final_gradients(self) -> list[Gradient]:
        if not self.offloads:
            return [Gradient(piece.param, values, piece.param_start) for piece, values in self.reduced_gradients()]
        return self._offloaded_gradients(piece for piece in self.master_slices if self.was_offloaded(piece.param))

    def _offloaded_gradients(self, pieces: Iterable[MasterSlice]) -> list[Gradient]:
        accelerator().synchronize()  # The copies to the CPU are asynchronous.
        return [Gradient(piece.param, self._offloaded_gradient(piece), piece.param_start) for piece in pieces]

    def _offloaded_gradient(self, piece: MasterSlice) -> Tensor:
        return piece.gradient

    @property
    @abstractmethod
    def offloads(self) -> bool: ...

    @abstractmethod
    def _call_norm_method(self) -> None: ...


def _reach_verdict(update: ScaleUpdate, adapter: ZeroAdapter) -> object:
    """ZeRO updates the loss scale just before its own branch that skips, so the verdict goes in here."""
    step = adapter.step
    if not (step.under_way and adapter.has_rules) or step.skipped:
        return update.proceed()
    found_bad = not (adapter.norm_sees_every_gradient or adapter._scanned) and bool(adapter.wrapper.has_overflow())
    if not found_bad and adapter.computes_norm and step.scaled_norm is None:
        adapter._call_norm_method()  # DeepSpeed later gets the stored result.
    adapter.decide(found_bad)
    update.overflow = step.skip_reason == "overflow"
    return update.proceed() if update.overflow or not step.skipped else None


def _note_scan(scan: Scan, adapter: ZeroAdapter) -> object:
    adapter._scanned = True
    return scan.proceed()


def _note_group_norm(measure: Call, adapter: ZeroAdapter) -> object:
    norm = measure.proceed()
    if adapter.step.under_way:
        adapter._group_norms.append(norm)
    return norm


def _measure_once(measure: Call, adapter: ZeroAdapter) -> object:
    if not adapter.step.under_way:
        return measure.proceed()
    if adapter._norm_result is None:
        adapter._norm_result = measure.proceed()
        adapter.step.take_norm(adapter._read_norm())
    return adapter._norm_result
