"""What the ZeRO optimizers have in common."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

from . import parallel
from .adapter import MasterSlice, OptimizerAdapter, full_size
from .call import Call, Hooks
from .seams import Seam
from .shadow import shadowed
from .tensors import as_floats, sum_of_squares

_LARGE_TENSOR = 2**22  # 32 MiB in fp64


class ZeroAdapter(OptimizerAdapter):
    partitioned = True

    def __init__(self, engine: Any, optimizer: Any) -> None:
        super().__init__(engine, optimizer)
        self.group_norms: list[Any] = []
        self.norm_result: Any = None  # what DeepSpeed's norm method returned in this step

    @property
    def loss_scale(self) -> float:
        return float(self.grad_scaler.get_scale() if self.grad_scaler_in_use else self.optimizer.loss_scale)

    @property
    def grad_scaler(self) -> Any:
        """torch_autocast in fp16 scales the loss with PyTorch's GradScaler."""
        return vars(self.optimizer).get("torch_autocast_gradscaler")

    @property
    def grad_scaler_in_use(self) -> bool:
        """ZeRO-3 of some releases makes a scaler, and never scales the loss with it."""
        return getattr(self.grad_scaler, "_scale", None) is not None

    @property
    def lowest_loss_scale(self) -> float | None:
        if self.grad_scaler_in_use:
            return 1.0  # GradScaler has no minimum, but below 1 it is no longer making room
        return float(self.optimizer.loss_scaler.min_scale) if self.optimizer.dynamic_loss_scale else None

    @contextmanager
    def without_error_at_lowest_scale(self) -> Iterator[bool]:
        scaler = self.optimizer.loss_scaler
        raises = getattr(scaler, "raise_error_at_min_scale", False)
        with shadowed(scaler, raise_error_at_min_scale=False):
            yield raises and scaler.cur_scale == scaler.min_scale and 1 in (scaler.delayed_shift, scaler.cur_hysteresis)

    def pending_gradients(self) -> list[tuple[Any, Any]]:
        if not self.offloads:
            return [(piece.param, gradient) for piece, gradient in self.reduced_gradients()]
        # The gradient may be on disk. Its norm stands in for it.
        norms = self.optimizer.norm_for_param_grads
        return [(param, norms[self.key_of(param)]) for param in self.parameters() if self.was_offloaded(param)]

    def drop_grad_scaler(self) -> None:
        self.optimizer.torch_autocast_gradscaler = None

    def grad_scaler_as_loss_scale(self) -> AbstractContextManager[None]:
        """Inside, the step unscales by the GradScaler's factor itself, and leaves the scaler alone."""
        scale = self.loss_scale
        return shadowed(
            self.optimizer, torch_autocast_gradscaler=None, custom_loss_scaler=True, external_loss_scale=scale
        )

    @property
    def at_boundary(self) -> bool:
        flag = self.optimizer.is_gradient_accumulation_boundary  # a method from 0.19.5
        return bool(flag() if callable(flag) else flag)

    def boundary_set(self, value: bool) -> AbstractContextManager[None]:
        is_method = callable(self.optimizer.is_gradient_accumulation_boundary)
        return shadowed(self.optimizer, is_gradient_accumulation_boundary=(lambda: value) if is_method else value)

    def key_of(self, param: Any) -> int:
        """The parameter's number in DeepSpeed's tables."""
        return self.optimizer.get_param_id(param)

    def was_offloaded(self, param: Any) -> bool:
        """Whether this step's gradient has reached the CPU."""
        return self.key_of(param) in self.optimizer.norm_for_param_grads

    @property
    def computes_norm(self) -> bool:
        return bool(vars(self.optimizer).get("compute_grad_norm", True))

    @cached_property
    def norm_sees_every_gradient(self) -> bool:
        """Whether a NaN or inf anywhere is sure to spoil the norm, before anything else has consumed it.

        Tensor parallelism leaves replicated parameters out of the norm. Muon rewrites gradients before it.
        """
        return self.computes_norm and not self.tensor_parallel and "muon" not in type(self.inner).__name__.lower()

    @contextmanager
    def step_in_progress(self) -> Iterator[None]:
        with super().step_in_progress():
            try:
                yield
            finally:
                self.group_norms, self.norm_result = [], None

    def scan_for_overflow(self) -> bool:
        return bool(self.optimizer.has_overflow())

    @cached_property
    def norm_takes_much_memory(self) -> bool:
        """DeepSpeed's norm widens one whole gradient at a time, which stock spares a step that has overflowed.

        Every rank must give the same answer, and a pipeline stage does not know the others' sizes.
        """
        sizes = map(full_size, self.parameters())
        return not self.offloads and (self.engine.pipeline_parallelism or max(sizes, default=0) > _LARGE_TENSOR)

    def scan_in_chunks(self) -> bool:
        squares = sum_of_squares([gradient for _, gradient in self.reduced_gradients()])
        return parallel.on_any_rank(self.engine, ~squares.isfinite())

    def pass_overflow_flag_to_norm(self) -> None:
        """With offload the norm is put together from stored ones, and safe_set_full_grad only raises this flag."""
        if not (self.offloads and vars(self.optimizer).get("local_overflow")):
            return
        norms = self.optimizer.norm_for_param_grads
        if all(map(math.isfinite, as_floats(list(norms.values())))):
            spoiled = sum_of_squares([]) + math.inf
            norms.update(dict.fromkeys(map(self.key_of, self.parameters()), spoiled))

    def measure_norm(self) -> None:
        """Runs DeepSpeed's norm ahead of its turn. The step then gets the stored result."""
        if self.computes_norm and self.scaled_norm is None:
            self._call_norm_method()

    def read_norm(self) -> float:
        """From `norm_result`, with one host sync."""
        # ZeRO-3 returns the groups' norms. ZeRO-1/2 returns their total, with the markers squared away.
        parts = self.norm_result if isinstance(self.norm_result, list) else [self.norm_result]
        values = as_floats([*parts, *self.group_norms])
        marked = any(value < 0 for value in values)
        return parallel.combine_norms(values if marked else values[: len(parts)])

    def discard_gradients(self, params: list[Any]) -> None:
        if self.offloads:
            # The gradient itself may be on its way to the CPU, or on disk. It is cleared at the inner step.
            for param in params:
                key = self.key_of(param)
                if key in self.optimizer.norm_for_param_grads:
                    self.optimizer.norm_for_param_grads[key] = self.optimizer.norm_for_param_grads[key].new_zeros(())
            return
        unwanted = set(params)
        for piece, gradient in self.reduced_gradients():
            if piece.param in unwanted:
                gradient.zero_()

    def reduced_gradients(self) -> Iterator[tuple[MasterSlice, Any]]:
        """Views of this rank's gradients between backward and the update, without offload."""
        group = None
        for piece in self.master_slices:
            if piece.group != group:
                # The tensors of one group, end to end, are laid out like its master.
                group, tensors = piece.group, iter(self.optimizer.averaged_gradients.get(piece.group) or ())
                tensor, begin, end = None, 0, 0
            while end <= piece.start and (tensor := next(tensors, None)) is not None:
                begin, end = end, end + tensor.numel()
            if tensor is not None:
                whole = tensor.numel() == piece.length
                yield piece, tensor if whole else tensor.view(-1).narrow(0, piece.start - begin, piece.length)

    def observers(self) -> Hooks:
        return {Seam.ZERO_NORM: _measure_once, Seam.ZERO_GROUP_NORM: _note_group_norm}

    @property
    @abstractmethod
    def offloads(self) -> bool: ...

    @abstractmethod
    def _call_norm_method(self) -> None: ...


def _note_group_norm(measure: Call, optimizer: ZeroAdapter) -> object:
    norm = measure.proceed()
    if optimizer.stepping:
        optimizer.group_norms.append(norm)
    # Some releases mark a bad norm with the integer -1, which their own next line cannot take.
    return float(norm) if isinstance(norm, int) else norm


def _measure_once(measure: Call, optimizer: ZeroAdapter) -> object:
    if not optimizer.stepping:
        return measure.proceed()
    if optimizer.scaled_norm is None:
        optimizer.norm_result = measure.proceed()
        optimizer.scaled_norm = optimizer.read_norm()
    return optimizer.norm_result
