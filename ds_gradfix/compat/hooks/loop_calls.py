"""A training loop's calls on the gradients and the optimizer. They tell whether one concerns this engine."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from types import MethodType
from typing import Any

from ...step import Phase
from ...utils.introspection import names_in_callers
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

    @property
    def module_parameters(self) -> set[int]:
        """Returns their ids, if the call is on one of torch's modules."""
        return set()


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
    def module_parameters(self) -> set[int]:
        return set(map(id, self.owner.parameters())) if isinstance(self.owner, torch.nn.Module) else set()

    @property
    def missed_part(self) -> set[int]:
        """For a call on a part of the model, returns the ids of its parameters whose gradients the wrapper has taken.

        It is empty if those may be a micro-batch, which the many loops that clear before each backward mean to keep.
        """
        adapter: Any = self._adapter
        loop = adapter.training_loop
        if not (isinstance(self.owner, torch.nn.Module) and adapter.step.backwards) or (loop and loop.has_had_backward):
            return set()
        part = adapter.uncounted_sums() & self.module_parameters
        return part if part and not self.is_for_engine else set()

    @property
    def misses_model(self) -> bool:
        """A wrapper has given the user's optimizer master weights in place of the model's parameters."""
        adapter: Any = self._adapter
        return not isinstance(self.owner, torch.nn.Module) and adapter.has_wrapper


class OfOptimizer(Call):
    __slots__ = ()
    owner: Leading[Any] = Leading()

    @property
    def is_for_engine(self) -> bool:
        adapter: Any = self._adapter
        return adapter.has_flat_masters and any(self.owner is each for each in adapter.inner_optimizers)


class FullGradient(Call):
    __slots__ = ()
    param: Named[Tensor] = Named("param", position=0)


class NewFullGradient(FullGradient):
    __slots__ = ()
    value: Named[Tensor] = Named("value", position=1)


class ScriptClip(Call):
    __slots__ = ()
    given: Named[Iterable[Tensor]] = Named("parameters", default=(), position=0)
    _max_norm: Named[float | None] = Named("max_norm", position=1)
    _norm_type: Named[float] = Named("norm_type", default=2, position=2)

    @property
    def params(self) -> Sequence[Tensor]:
        """A generator can be read only once, so the rest of the chain gets a copy.

        That is a list if the script may just have picked the parameters by their `.grad`, and a tuple otherwise.
        """
        given: Any = self.given
        frame = getattr(given, "gi_frame", None)
        may_be_picked = isinstance(given, list) or (frame is not None and frame.f_code.co_name == "<genexpr>")
        params = [given] if torch.is_tensor(given) else list(given)
        self.given = copy = params if may_be_picked else tuple(params)
        return copy

    def leave_out_engine(self) -> None:
        adapter: Any = self._adapter
        own = set(map(id, (*adapter.parameters(), *adapter.masters())))
        self.given = tuple(param for param in self.params if id(param) not in own)

    @property
    def masters(self) -> set[int]:
        """Returns the ids of the master weights among them, which a wrapper has put into `optimizer.param_groups`."""
        adapter: Any = self._adapter
        return set(map(id, adapter.masters())) & set(map(id, self.params)) if adapter.has_wrapper else set()

    @property
    def _stands_for_all(self) -> bool:
        """It has all of the optimizer's groups, or all that have a `.grad`. Under ZeRO, either list may be empty."""
        adapter: Any = self._adapter
        if masters := self.masters:
            return len(masters) == len(adapter.masters())
        params = self.params
        if not isinstance(params, list) or (not params and adapter.engine.others()):
            return False
        held = {id(param) for param in adapter.parameters() if param.grad is not None}
        if held == set(map(id, params)) and "grad" in names_in_callers():
            return True
        has_empty_groups = not any(group["params"] for group in adapter.inner.param_groups)
        return not params and has_empty_groups and "param_groups" in names_in_callers()

    @property
    def limit(self) -> float:
        """It is infinite if the call only reads the norm. Scripts also pass 0 or None to DeepSpeed for "no limit"."""
        limit = float(self._kwargs.get("clip_value", self._max_norm) or 0)
        return limit if limit > 0 else math.inf

    @property
    def is_by_value(self) -> bool:
        return self._original.__name__ == "clip_grad_value_"

    @property
    def order(self) -> float:
        """Clipping by value bounds the largest element, which is the norm of infinite order."""
        return math.inf if self.is_by_value else float(self._norm_type)

    @property
    def is_2_norm(self) -> bool:
        return self.order == 2

    @property
    def covers_all(self) -> bool:
        adapter: Any = self._adapter
        return adapter.trains_only(self.params) or self._stands_for_all

    @property
    def is_like_deepspeeds(self) -> bool:
        """It clips the 2-norm of all the parameters that the engine trains."""
        return self.is_2_norm and self.covers_all

    @property
    def is_in_vain(self) -> bool:
        """In plain PyTorch it would clip gradients of this engine, and on stock it does not reach them."""
        adapter: Any = self._adapter
        loop, is_frameworks = adapter.training_loop, isinstance(self._original, MethodType)
        if adapter.step.phase > Phase.BACKWARD or self.limit == math.inf:
            return False  # The script has replaced DeepSpeed's clipping, or only reads the norm.
        if is_frameworks and loop and loop.is_trainer and not loop.in_micro_batch:
            return False  # Trainer repeats max_grad_norm.
        # On stock, accelerator.backward() has taken the step by now.
        is_late = loop and loop.backwards and (loop.waiting_update or not adapter.step.backwards)
        misses_gradients = adapter.step.backwards and (adapter.partitioned or is_frameworks or self.masters)
        if not (is_late or misses_gradients):
            return False
        has_own = not set(map(id, adapter.parameters())).isdisjoint(map(id, self.params))
        return has_own or bool(self.masters) or self._stands_for_all
