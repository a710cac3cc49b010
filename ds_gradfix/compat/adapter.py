"""What every optimizer family looks like to a patch."""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from ..facts import Family
from . import parallel
from .call import Hooks
from .seams import Seam

CLIP_EPSILON = 1e-6  # both PyTorch and DeepSpeed add this to the norm


class MasterSlice(NamedTuple):
    """The part of a parameter that this rank updates, and where it lies in a tensor of the inner optimizer."""

    param: Any
    group: int
    master: Any
    start: int
    length: int
    param_start: int

    def of(self, flat: Any) -> Any:
        """This slice of the master, or of a tensor that is laid out like it. A whole one keeps its shape."""
        tensor = flat.detach()
        return tensor if tensor.numel() == self.length else tensor.view(-1).narrow(0, self.start, self.length)


def slices_of_partition(
    params: Iterable[Any], group: int, flat_weights: Any, master: Any, partition: int
) -> Iterator[MasterSlice]:
    """For parameters that are views of one flat buffer. Their addresses allow for any order and padding.

    So they must be read before the script runs, which may move a parameter's data.
    """
    first = partition * master.numel()
    for param in params:
        offset = (param.data_ptr() - flat_weights.data_ptr()) // flat_weights.element_size()
        begin, end = max(offset, first), min(offset + param.numel(), first + master.numel())
        if begin < end:
            yield MasterSlice(param, group, master, begin - first, end - begin, begin - offset)


def full_size(param: Any) -> int:
    return int(param.ds_numel if hasattr(param, "ds_numel") else param.numel())


class OptimizerAdapter(ABC):
    """It may be made before the optimizer's __init__ has run, so it reads nothing until it is asked."""

    family: ClassVar[Family]
    step_seam: ClassVar[Seam] = Seam.OPTIMIZER_STEP
    partitioned: ClassVar[bool] = False  # each rank updates its own part of the weights

    def __init__(self, engine: Any, optimizer: Any) -> None:
        # The model's gradient hooks keep the optimizer alive, and it must not keep the engine alive in turn.
        self._engine = weakref.ref(engine)
        self.optimizer = optimizer
        self.stepping = False
        self.step_scale = 1.0  # the loss scale that this step's gradients carry
        self.scaled_norm: float | None = None
        # Called on a bad step, at the last moment at which the gradients at fault can be told from the others.
        self.note_culprits: Callable[[], object] = lambda: None
        self._master_slices: list[MasterSlice] = []
        self._sliced_masters: list[Any] = []

    @property
    def engine(self) -> Any:
        return self._engine()

    @property
    def inner(self) -> Any:
        """The user's own optimizer."""
        return self.optimizer.optimizer

    @property
    def inner_optimizers(self) -> list[Any]:
        return [self.inner]

    @property
    def clip_limit(self) -> float:
        """The limit that the next step will use; 0 for none."""
        return float(self.optimizer.clip_grad)

    def set_clip_limit(self, limit: float) -> None:
        self.optimizer.clip_grad = limit

    @property
    def loss_scale(self) -> float:
        return 1.0

    @property
    def lowest_loss_scale(self) -> float | None:
        """None unless the scale is dynamic."""
        return None

    def without_error_at_lowest_scale(self) -> AbstractContextManager[bool]:
        """Yields whether DeepSpeed would have raised it for this overflow."""
        return nullcontext(False)

    @property
    def skipped(self) -> bool:
        """DeepSpeed's own flag, which the engine, accelerate and Trainer read."""
        return bool(getattr(self.optimizer, "overflow", False))

    @skipped.setter
    def skipped(self, value: bool) -> None:
        self.optimizer.overflow = value

    @cached_property
    def tensor_parallel(self) -> bool:
        return parallel.tensor_parallel_size(self.engine) > 1

    @contextmanager
    def step_in_progress(self) -> Iterator[None]:
        self.stepping, self.step_scale, self.scaled_norm = True, self.loss_scale, None
        try:
            yield
        finally:
            self.stepping = False

    @property
    def norm_is_bad(self) -> bool:
        return self.scaled_norm is not None and not math.isfinite(self.scaled_norm)

    def norms(self) -> tuple[float, float] | tuple[None, None]:
        """The last step's norm before and after clipping. None if the config turns the norm off."""
        if self.skipped or self.norm_is_bad:
            return math.inf, math.inf
        if self.scaled_norm is None:
            return None, None
        before = self.scaled_norm / self.step_scale
        return before, before * self.clip_factor(before)

    def clip_factor(self, norm: float) -> float:
        return min(1.0, self.clip_limit / (norm + CLIP_EPSILON)) if self.clip_limit > 0 else 1.0

    def publish_norm(self, norm: float | None) -> None:
        """Sets what engine.get_global_grad_norm() returns."""
        self.engine._global_grad_norm = norm

    @property
    def master_slices(self) -> list[MasterSlice]:
        self.find_master_slices()
        return self._master_slices

    def find_master_slices(self) -> None:
        """Anew whenever the masters are others: BAdam rebuilds them, and a plain optimizer can be given more."""
        masters = self.masters()
        if list(map(id, masters)) != list(map(id, self._sliced_masters)):
            self._master_slices, self._sliced_masters = list(self._slice_masters()), masters

    def masters(self) -> list[Any]:
        """The tensors that the inner optimizer steps."""
        return [master for group in self.inner.param_groups for master in group["params"]]

    def parameters(self) -> list[Any]:
        """The model's parameters that the optimizer has taken on, on any data-parallel rank."""
        return [param for group in self.parameter_groups() for param in group]

    def discard_gradients(self, params: list[Any]) -> None:  # noqa: B027
        """Takes whatever is left of these parameters' gradients out of the coming step and its norm."""

    def rescaled(self, ratio: float) -> None:  # noqa: B027
        """Called when the loss scale has changed at a moment that DeepSpeed does not expect."""

    def optimized_parameters(self) -> list[Any]:
        return self.parameters()

    def learning_rates(self) -> dict[Any, float]:
        """By master, for the groups that the inner optimizer is about to step."""
        groups = (group for inner in self.inner_optimizers for group in inner.param_groups)
        return {master: float(group.get("lr") or 0) for group in groups for master in group["params"]}

    def gradients(self) -> list[tuple[Any, Any]]:
        """(parameter, gradient) as the inner optimizer has them, in the groups that it is about to step."""
        stepping = self.learning_rates()
        pieces = (piece for piece in self.master_slices if piece.master in stepping and piece.master.grad is not None)
        return [(piece.param, piece.of(piece.master.grad)) for piece in pieces]

    def pending_gradients(self) -> list[tuple[Any, Any]]:
        """(parameter, gradient) as they are between backward and the update."""
        return [(param, param.grad) for param in self.parameters() if param.grad is not None] or self.gradients()

    @abstractmethod
    def observers(self) -> Hooks:
        """Hooks that fill in `scaled_norm`. They stand inside those of every patch."""

    @abstractmethod
    def parameter_groups(self) -> list[list[Any]]: ...

    @abstractmethod
    def _slice_masters(self) -> Iterator[MasterSlice]: ...
