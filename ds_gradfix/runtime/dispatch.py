"""One plain function per wrapped method, which runs the calling engine's chain of hooks.

A proxy object would not do: torch.compile can drop it silently, and LR schedulers bypass it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from types import MethodType
from typing import Any

from ..compat.engine import training_engines
from ..compat.hooks import points
from ..compat.hooks.call import Call, run_chain
from ..compat.hooks.points import HOOK_POINTS, OF_NO_ENGINE, HookPoint, Target
from ..compat.optimizers.adapter import OptimizerAdapter
from ..utils.lazy import compile_check
from ..utils.shadow import InstanceWrapper
from ..utils.types import Optimizer
from .replacements import Replacements
from .state import KEY, EngineState, state_of

Function = Callable[..., Any]

# A function has no `self` to say which engine is calling.
_stepping: ContextVar[EngineState | None] = ContextVar("ds_gradfix_stepping", default=None)
Decorator = Callable[[Function, Function], Function]  # It gets DeepSpeed's function, and its dispatcher.


def method_dispatcher(point: HookPoint[Any, Any], replacements: Replacements, original: Function) -> Function:
    def dispatch(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = self.__dict__.get(KEY)
        is_served = state is not None and state.replacements is replacements and replacements.live
        if not is_served or point not in state.chains:
            return original(self, *args, **kwargs)
        return run_chain(point.call, state.chains[point], state.adapter, MethodType(original, self), args, kwargs)

    return dispatch


def function_dispatcher(point: HookPoint[Any, Any], replacements: Replacements, original: Function) -> Function:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        state = _stepping.get()
        if state is None or state.replacements is not replacements:
            return original(*args, **kwargs)
        return run_chain(point.call, state.chains.get(point, ()), state.adapter, original, args, kwargs)

    return dispatch


def dispatcher_for_all_engines(point: HookPoint[Any, Any], replacements: Replacements, original: Function) -> Function:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        function = original
        for state in filter(None, map(state_of, training_engines())):
            if state.replacements is replacements and point in state.chains:
                function = functools.wraps(original)(functools.partial(reach, point, state, function))
        return function(*args, **kwargs)

    is_compiling = compile_check()
    return lambda *args, **kwargs: (original if is_compiling() else dispatch)(*args, **kwargs)


def unless_compiling(original: Function, dispatch: Function) -> Function:
    """A script may compile the whole engine, and the compiler must then see stock's code alone."""
    is_compiling = compile_check()

    def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (original if is_compiling() else dispatch)(owner, *args, **kwargs)

    return method


def also_through_proxy(original: Function, dispatch: Function) -> Function:
    """Lightning gives the script a proxy that inherits the optimizer's zero_grad, and forwards its attributes."""

    def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = None if KEY in vars(owner) else getattr(owner, KEY, None)
        if state is None or not state.replacements.live:
            return dispatch(owner, *args, **kwargs)
        return reach(points.ZERO_GRAD, state, MethodType(original, owner), *args, **kwargs)

    return method


class Installer:
    """Puts a dispatcher on each of DeepSpeed's hook points."""

    def __init__(self, replacements: Replacements, decorators: Mapping[HookPoint[Any, Any], Decorator]) -> None:
        self._replacements, self._decorators = replacements, decorators
        self._wrapped: set[HookPoint[Any, Any]] = set()

    def install(self) -> None:
        """Checks the on-demand hook points too, so that a missing method raises while DeepSpeed can be left stock."""
        for target in (target for point in HOOK_POINTS.values() for target in point.targets):
            if not (target.optional or target.exists()):
                raise AttributeError(target.path)
        self.wrap(point for point in HOOK_POINTS.values() if not point.on_demand)

    def wrap(self, points: Iterable[HookPoint[Any, Any]]) -> None:
        for point in points:
            if point not in self._wrapped:
                self._wrapped.add(point)
                for target in filter(Target.exists, point.targets):
                    is_imported_by_scripts = point in OF_NO_ENGINE and not target.is_method
                    wrap = self._replacements.wrap_everywhere if is_imported_by_scripts else self._replacements.wrap
                    wrap(target.module, target.path, functools.partial(self._make, point, target))

    def _make(self, point: HookPoint[Any, Any], target: Target, original: Function) -> Function:
        make = method_dispatcher if target.is_method else function_dispatcher
        dispatch = (dispatcher_for_all_engines if point in OF_NO_ENGINE else make)(point, self._replacements, original)
        if point in self._decorators:
            dispatch = self._decorators[point](original, dispatch)
        return functools.wraps(original)(dispatch)


def reach(
    point: HookPoint[Any, Any], state: EngineState, function: Function = lambda: None, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs the engine's hooks around a function that is not DeepSpeed's."""
    return run_chain(point.call, state.chains.get(point, ()), state.adapter, function, args, kwargs)


def open_inner_points(step: Call, adapter: OptimizerAdapter) -> object:
    """Switches on the hook points that exist only inside an optimizer step."""
    state = state_of(adapter.engine.raw)
    assert state is not None
    token = _stepping.set(state)
    try:
        return _proceed_with_inner_steps(step, state, adapter.inner_optimizers)
    finally:
        _stepping.reset(token)


def _proceed_with_inner_steps(step: Call, state: EngineState, optimizers: list[Optimizer]) -> object:
    if not optimizers:
        return step.proceed()
    inner, *others = optimizers
    point = points.INNER_STEP

    @functools.wraps(inner.step)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        """Takes itself off meanwhile, because the optimizer's own code may call or replace its step."""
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
