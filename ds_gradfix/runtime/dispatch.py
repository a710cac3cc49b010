"""One plain function per wrapped method, which runs the calling engine's chain of hooks.

Plain, because a proxy object on a method can be dropped by torch.compile, and is bypassed by LR schedulers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from types import MethodType
from typing import Any

from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call, run_chain
from ..compat.seams import Seam
from ..compat.shadow import shadowed
from .replacements import Replacements
from .state import KEY, EngineState, state_of

Function = Callable[..., Any]

# A function has no `self` to say which engine is calling.
_stepping: ContextVar[EngineState | None] = ContextVar("ds_gradfix_stepping", default=None)


def method_dispatcher(seam: Seam, replacements: Replacements, original: Function) -> Function:
    @functools.wraps(original)
    def dispatch(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = self.__dict__.get(KEY)
        if state is None or seam not in state.chains or state.replacements is not replacements or not replacements.live:
            return original(self, *args, **kwargs)
        return run_chain(state.chains[seam], state.adapter, MethodType(original, self), args, kwargs)

    return dispatch


def function_dispatcher(seam: Seam, replacements: Replacements, original: Function) -> Function:
    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        state = _stepping.get()
        if state is None or state.replacements is not replacements:
            return original(*args, **kwargs)
        return run_chain(state.chains.get(seam, ()), state.adapter, original, args, kwargs)

    return dispatch


def open_step(step: Call, adapter: OptimizerAdapter) -> object:
    """The outermost hook of an optimizer step. It switches on the seams that exist only inside one."""
    state = state_of(adapter.engine)
    assert state is not None
    with ExitStack() as stack:
        stack.callback(_stepping.reset, _stepping.set(state))
        stack.enter_context(adapter.step_in_progress())
        for inner in adapter.inner_optimizers:
            stack.enter_context(shadowed(inner, step=_inner_step_dispatcher(state, inner.step)))
        return step.proceed()


def _inner_step_dispatcher(state: EngineState, original: Function) -> Function:
    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return run_chain(state.chains.get(Seam.INNER_STEP, ()), state.adapter, original, args, kwargs)

    return dispatch
