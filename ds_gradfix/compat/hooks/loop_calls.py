"""The calls that a training loop makes on the gradients. They tell whether one concerns this engine."""

from __future__ import annotations

import math
from collections.abc import Iterable
from types import MethodType
from typing import Any

from ...step import Phase
from ...utils.lazy import torch
from ...utils.types import Tensor
from .call import Call, Leading, Named


class ZeroGrad(Call):
    __slots__ = ()

    @property
    def is_for_engine(self) -> bool:
        return True

    @property
    def is_on_wrapper(self) -> bool:
        """DeepSpeed's own optimizer holds no parameter but the engine's."""
        owner = getattr(self._original, "__self__", None)
        return owner is not None and not isinstance(owner, torch.nn.Module)

    @property
    def misses_model(self) -> bool:
        return False


class TorchZeroGrad(ZeroGrad):
    __slots__ = ()
    owner: Leading[Any] = Leading()

    @property
    def is_for_engine(self) -> bool:
        """It is for the user's optimizer or a proxy of it, or for a module that has all the trained parameters."""
        adapter: Any = self._adapter
        if isinstance(self.owner, torch.nn.Module):
            return adapter.trains_only(self.owner.parameters())
        return getattr(self.owner, "param_groups", None) is adapter.inner.param_groups

    @property
    def misses_model(self) -> bool:
        """A wrapper has given the user's optimizer master weights in place of the model's parameters."""
        adapter: Any = self._adapter
        return not isinstance(self.owner, torch.nn.Module) and adapter.wrapper is not adapter.inner


class ScriptClip(Call):
    __slots__ = ()
    given: Named[Iterable[Tensor]] = Named("parameters", default=(), position=0)
    _max_norm: Named[float | None] = Named("max_norm", position=1)
    _norm_type: Named[float] = Named("norm_type", default=2, position=2)

    @property
    def params(self) -> list[Tensor]:
        """A generator can be read only once, so the rest of the chain gets the list."""
        self.given = params = [self.given] if torch.is_tensor(self.given) else list(self.given)
        return params

    def leave_out_engine(self) -> None:
        own = set(map(id, self._adapter.parameters()))  # type: ignore[attr-defined]
        self.given = [param for param in self.params if id(param) not in own]

    @property
    def limit(self) -> float:
        """It is infinite if the call only reads the norm. Scripts also pass 0 or None to DeepSpeed for "no limit"."""
        limit = float(self._kwargs.get("clip_value", self._max_norm) or 0)
        return limit if limit > 0 else math.inf

    @property
    def is_by_value(self) -> bool:
        return self._original.__name__ == "clip_grad_value_"

    @property
    def is_like_deepspeeds(self) -> bool:
        """It clips the 2-norm of all the parameters that the engine trains."""
        is_2_norm = not self.is_by_value and float(self._norm_type) == 2
        return is_2_norm and self._adapter.trains_only(self.params)  # type: ignore[attr-defined]

    @property
    def is_in_vain(self) -> bool:
        """In plain PyTorch it would clip gradients of this engine, and on stock it does not reach them."""
        adapter: Any = self._adapter
        loop = adapter.training_loop
        if adapter.step.phase > Phase.BACKWARD or (loop and loop.is_trainer and not loop.in_micro_batch):
            return False  # The script has replaced DeepSpeed's clipping, or Trainer repeats max_grad_norm.
        is_late = loop and loop.backwards and (loop.waiting_update or not adapter.step.backwards)
        is_accelerates = isinstance(self._original, MethodType)
        if not (is_late or (adapter.step.backwards and (adapter.partitioned or is_accelerates))):
            return False
        return self.limit < math.inf and not set(map(id, adapter.parameters())).isdisjoint(map(id, self.params))
