"""One plain function per wrapped method, which runs the calling engine's chain of hooks.

Plain, because a proxy object on a method can be dropped by torch.compile, and is bypassed by LR schedulers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any

from ..compat.hooks import points
from ..compat.hooks.call import Call, run_chain
from ..compat.hooks.points import HookPoint
from ..compat.optimizers.adapter import OptimizerAdapter
from ..utils.shadow import InstanceWrapper
from .replacements import Replacements
from .state import KEY, EngineState, state_of

Function = Callable[..., Any]

# A function has no `self` to say which engine is calling.
_stepping: ContextVar[EngineState | None] = ContextVar("ds_gradfix_stepping", default=None)


def method_dispatcher(point: HookPoint[Any, Any], replacements: Replacements, original: Function) -> Function:
    @functools.wraps(original)
    def dispatch(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = self.__dict__.get(KEY)
        if (
            state is None
            or point not in state.chains
            or state.replacements is not replacements
            or not replacements.live
        ):
            return original(self, *args, **kwargs)
        return run_chain(point.call, state.chains[point], state.adapter, MethodType(original, self), args, kwargs)

    return dispatch


def function_dispatcher(point: HookPoint[Any, Any], replacements: Replacements, original: Function) -> Function:
    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        state = _stepping.get()
        if state is None or state.replacements is not replacements:
            return original(*args, **kwargs)
        return run_chain(point.call, state.chains.get(point, ()), state.adapter, original, args, kwargs)

    return dispatch


def reach(point: HookPoint[Any, Any], state: EngineState) -> None:
    """Opens a seam that holds no code of DeepSpeed's."""
    run_chain(point.call, state.chains.get(point, ()), state.adapter, lambda: None, (), {})


def open_inner_points(step: Call, adapter: OptimizerAdapter) -> object:
    """Switches on the seams that exist only inside an optimizer step."""
    state = state_of(adapter.engine.raw)
    assert state is not None
    token = _stepping.set(state)
    try:
        return _proceed_with_inner_steps(step, state, adapter.inner_optimizers)
    finally:
        _stepping.reset(token)


def _proceed_with_inner_steps(step: Call, state: EngineState, optimizers: list[Any]) -> object:
    if not optimizers:
        return step.proceed()
    inner, *others = optimizers
    point = points.INNER_STEP

    @functools.wraps(inner.step)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        """The optimizer's own code finds itself as it is on stock: it may call or replace its step."""
        was_on = wrapper.take_off()
        try:
            method = inner.step if was_on else dispatch.__wrapped__
            return run_chain(point.call, state.chains.get(point, ()), state.adapter, method, args, kwargs)
        finally:
            if was_on:
                wrapper.put_on()

    wrapper = InstanceWrapper(inner, "step", dispatch)
    wrapper.put_on()
    try:
        return _proceed_with_inner_steps(step, state, others)
    finally:
        wrapper.take_off()
