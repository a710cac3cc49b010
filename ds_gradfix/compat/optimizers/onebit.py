"""Gives access to 1-bit Adam, 0/1 Adam and 1-bit LAMB, which DeepSpeed has up to 0.19.6."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...run_info import OptimizerKind
from ...utils.lazy import dist
from ...utils.shadow import shadowed
from ...utils.types import Tensor
from .. import parallel
from .adapter import OptimizerAdapter


class Variance(NamedTuple):
    """The variance that the optimizer keeps for one tensor. Its compressed momentum has one size in all elements."""

    values: Tensor
    running_copy: Tensor | None  # LAMB rescales its steps against this.
    mask: Tensor | None  # The user's mask is 0 where the momentum is held at 0.

    @property
    def version(self) -> tuple[int, int]:
        """This changes when the values are written to or replaced by a load, provided that they are kept alive."""
        return id(self.values), self.values._version


class OnebitOptimizer:
    def __init__(self, adapter: OptimizerAdapter) -> None:
        self._inner: Any = adapter.inner
        self._engine = adapter.engine
        self._is_zero_one = adapter.kind is OptimizerKind.ZERO_ONE
        self.freeze_setting = "var_freeze_step" if self._is_zero_one else "freeze_step"
        self.start_setting = "var_update_scaler" if self._is_zero_one else "freeze_step"  # It starts the compression.

    @property
    def freeze_step(self) -> int:
        return getattr(self._inner, self.freeze_setting)

    @freeze_step.setter
    def freeze_step(self, step: int) -> None:
        setattr(self._inner, self.freeze_setting, step)  # No checkpoint holds this.

    @property
    def steps_taken(self) -> int:
        """The optimizer counts its set-up step, and no skipped ones."""
        return max((state.get("step", 0) for state in self._inner.state.values()), default=0)

    @property
    def frozen(self) -> bool:
        return any(vars(self._inner).get(key) for key in ("adam_freeze_key", "lamb_freeze_key", "freeze_key"))

    @property
    def compressing(self) -> bool:
        """0/1 Adam starts before its freeze, as soon as it leaves steps between two updates of the variance."""
        if self.frozen:
            return True
        return self._is_zero_one and any(state.get("var_interval", 1) > 1 for state in self._inner.state.values())

    def variances(self) -> list[Variance]:
        return [
            Variance(state["exp_avg_sq"], state.get("exp_avg_sq_fresh"), group.get("exp_avg_mask"))
            for group in self._inner.param_groups
            if not group.get("non_freeze")
            for state in (self._inner.state.get(param, {}) for param in group["params"] if param.numel())
            if "exp_avg_sq" in state
        ]

    def wrongly_taken_for_reduced(self) -> list[Tensor]:
        """Lists the gradients that the coming step will not communicate.

        A load restarts 0/1 Adam's schedule, but does not turn the engine's all-reduce on again.
        """
        inner, engine = self._inner, self._engine.raw
        if not self._is_zero_one or not inner.initialize or self.frozen:
            return []
        if engine.pipeline_enable_backward_allreduce if inner.using_pipeline else engine.enable_backward_allreduce:
            return []

        def updates_variance(state: dict[str, Any]) -> bool:
            return "worker_error" not in state or (state["step"] + 1) % state["var_interval"] == 0

        params = (param for group in inner.param_groups for param in group["params"] if param.grad is not None)
        return [param.grad for param in params if updates_variance(inner.state.get(param, {}))]

    def average(self, gradient: Tensor) -> Tensor:
        """Averages over the ranks, in place."""
        group = parallel.data_parallel_group(self._engine)
        dist.all_reduce(gradient.div_(dist.get_world_size(group)), group=group)
        return gradient

    def variance_shortfall(self) -> float:
        """Returns how many times larger the variance would be, had all gradients been like this. It communicates."""
        steps, expected, found = min(self.steps_taken, self.freeze_step), 0.0, 0.0
        for group in self._inner.param_groups:
            for param in group["params"]:
                if param.grad is not None and param.numel() and param in self._inner.state:
                    squares = float(self.average(param.grad.clone()).square_().sum())
                    expected += squares * (1 - group["betas"][1] ** steps)
                    found += float(self._inner.state[param]["exp_avg_sq"].sum())
        return expected / found if found else 1.0

    @contextmanager
    def empty_parameters_hidden(self) -> Iterator[bool]:
        """Yields whether there are any. Checkpoints, written outside the block, keep their layout."""
        inner = self._inner
        empty = [param for group in inner.param_groups for param in group["params"] if not param.numel()]
        if not empty:
            yield False
            return
        groups = [
            {**group, "params": [each for each in group["params"] if each.numel()]} for group in inner.param_groups
        ]
        with shadowed(inner, param_groups=[group for group in groups if group["params"]]):
            yield True
        for param in filter(inner.state.__contains__, empty):
            inner.state[param]["step"] = self.steps_taken  # A load reads the stage from the first parameter.
