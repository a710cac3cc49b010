"""Stands around the building of an engine: plans its patches, links their hooks, and says what was decided."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from .. import __version__, messages
from ..compat import engines
from ..compat.adapter import OptimizerAdapter
from ..compat.lazy import compile_check
from ..compat.seams import PER_PARAMETER, Seam
from ..diagnose import WATCHERS
from ..diagnose.clip_limit import describe_limit
from ..facts import is_tested
from ..plan import State, plan, uniform_plan
from ..settings import Settings
from .dispatch import Function, function_dispatcher, method_dispatcher, open_step
from .records import record_step
from .replacements import Replacements
from .roll_call import RollCall
from .state import KEY, EngineState, state_of

_engine_being_built: ContextVar[Any] = ContextVar("ds_gradfix_building", default=None)


class Builder:
    def __init__(self, replacements: Replacements, settings: Callable[[], Settings]) -> None:
        self._replacements = replacements
        self._settings = settings
        self._wrapped: set[Seam] = set()
        self._warned_of_stock_engine = False
        self.engines: weakref.WeakSet[Any] = weakref.WeakSet()
        self.latest: Callable[[], Any] = lambda: None

    def install(self) -> None:
        for seam in Seam:
            if seam not in PER_PARAMETER:
                self._wrap(seam)
            elif missing := [target.path for target in seam.value if not (target.optional or target.exists())]:
                raise AttributeError(missing[0])  # now, while DeepSpeed can still be left stock

    def _wrap(self, seam: Seam) -> None:
        special = {
            Seam.ENGINE_INIT: self._around_engine_init,
            Seam.OPTIMIZER_INIT: self._around_optimizer_init,
            Seam.FORWARD: self._around_forward,
            Seam.MODEL_STEP: self._around_model_step,
        }
        for target in seam.value:
            dispatcher = method_dispatcher if "." in target.path else function_dispatcher
            make = special.get(seam) or functools.partial(dispatcher, seam, self._replacements)
            if not target.optional or target.exists():
                self._replacements.wrap(target.module, target.path, make)
        self._wrapped.add(seam)

    def _around_engine_init(self, original: Function) -> Function:
        @functools.wraps(original)
        def __init__(engine: Any, *args: Any, **kwargs: Any) -> None:
            if not self._replacements.live or _engine_being_built.get() is engine:  # a subclass calls its base
                return original(engine, *args, **kwargs)
            state = vars(engine)[KEY] = EngineState(self._settings(), self._replacements)
            token = _engine_being_built.set(engine)
            try:
                original(engine, *args, **kwargs)
            finally:
                _engine_being_built.reset(token)
            self._finish(engine, state)

        return __init__

    def _around_optimizer_init(self, original: Function) -> Function:
        """Plans as soon as the family is known, because some patches act while the wrapper is built."""
        dispatch = method_dispatcher(Seam.OPTIMIZER_INIT, self._replacements, original)

        @functools.wraps(original)
        def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            engine = _engine_being_built.get()
            state = state_of(engine)
            if state is not None and state.adapter is None and engines.trains(engine):
                adapter = engines.adapter_for(engine, optimizer)
                if adapter is not None:
                    vars(optimizer)[KEY] = state
                    _link(state, adapter)
            dispatch(optimizer, *args, **kwargs)

        return __init__

    def _around_forward(self, original: Function) -> Function:
        """A script may compile the whole engine, and the compiler must then see stock's forward alone."""
        dispatch, is_compiling = method_dispatcher(Seam.FORWARD, self._replacements, original), compile_check()

        @functools.wraps(original)
        def forward(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
            return (original if is_compiling() else dispatch)(engine, *args, **kwargs)

        return forward

    def _around_model_step(self, original: Function) -> Function:
        dispatch = method_dispatcher(Seam.MODEL_STEP, self._replacements, original)

        @functools.wraps(original)
        def step(engine: Any, *args: Any, **kwargs: Any) -> Any:
            if self._replacements.live and not self._warned_of_stock_engine and state_of(engine) is None:
                self._warned_of_stock_engine = True
                messages.warn(
                    "This engine was built before ds_gradfix.apply(), so it stays stock. "
                    "Move apply() ahead of deepspeed.initialize(), or set DS_GRADFIX=1."
                )
            return dispatch(engine, *args, **kwargs)

        return step

    def release_engines(self) -> None:
        for engine in self.engines:
            state = vars(engine)[KEY]
            for watcher in state.watchers:
                watcher.detach()
            if state.adapter is not None:
                state.adapter.skipped = False  # stock never clears it outside fp16, and would skip from here on

    def _finish(self, engine: Any, state: EngineState) -> None:
        if not engines.trains(engine):
            return
        identity = {"ds_gradfix": __version__, "deepspeed": engines.running_release()}
        roll_call = RollCall(engine, {**identity, **dataclasses.asdict(state.settings)})
        all_present = roll_call.at_build()
        self.engines.add(engine)
        self.latest = weakref.ref(engine)
        if state.adapter is None and engine.optimizer is engine.basic_optimizer:
            adapter = engines.adapter_for(engine, engine.optimizer)
            if adapter is not None:
                _link(state, adapter)
        if state.adapter is None:
            what = "Apex amp" if engine.optimizer is engine.basic_optimizer else type(engine.optimizer).__name__
            state.decisions = uniform_plan(State.UNSUPPORTED, f"{what} is not covered")
            text = f"{what} is not covered, so this engine runs stock DeepSpeed. Use plain ZeRO to get the repairs."
            messages.warn_or_raise(text, state.settings.strict)
            return
        state.adapter.skipped = False  # accelerate looks once, now, for whether the flag exists
        state.adapter.find_master_slices()  # before the script can move a parameter's data
        _announce(state, state.adapter)
        _watch(state, state.adapter)
        if not all_present:
            state.add_hooks("roll call", {Seam.MODEL_STEP: roll_call.before_step}, outermost=True)
        for seam in state.chains.keys() - self._wrapped:
            self._wrap(seam)


def _link(state: EngineState, adapter: OptimizerAdapter) -> None:
    run = engines.describe(adapter)
    state.adapter, state.run, state.decisions = adapter, run, plan(run.release, run, state.settings)
    state.add_hooks("records", {Seam.MODEL_STEP: record_step})
    state.add_hooks("step", {adapter.step_seam: open_step})
    for decision in state.decisions:
        if decision.state is State.ACTIVE:
            state.add_hooks(decision.patch.name, decision.patch.hooks_for(run))
    state.add_hooks("observers", adapter.observers())
    if Seam.ROUTE in state.chains:
        for router in engines.routers(adapter.engine):
            vars(router)[KEY] = state


def _watch(state: EngineState, adapter: OptimizerAdapter) -> None:
    assert state.run is not None
    state.watchers = [kind(adapter, state.run, state.settings) for kind in WATCHERS]
    for watcher in state.watchers:
        watcher.attempt(watcher.start)
        state.add_hooks("watchers", watcher.outer_hooks(), outermost=True)
        state.add_hooks("watchers", watcher.inner_hooks())


def _announce(state: EngineState, adapter: OptimizerAdapter) -> None:
    run = state.run
    assert run is not None
    active = [decision.patch.name for decision in state.decisions if decision.state is State.ACTIVE]
    messages.info(
        f"{__version__} on DeepSpeed {run.release}: stage {run.stage}, {run.precision}, {run.family.value}\n"
        f"  patches: {', '.join(active) or 'none'}\n"
        f"  {describe_limit(adapter)}"
    )
    if not is_tested(run.release):
        messages.warn(f"DeepSpeed {run.release} has not been tested with this plugin. Run `ds-gradfix verify` once.")
    for decision in state.decisions:
        if decision.state is State.UNSUPPORTED:
            text = f"This config trains wrongly on DeepSpeed {run.release} ({decision.patch.name}). {decision.reason}"
            messages.warn_or_raise(text, state.settings.strict)
