"""Follows an engine through its life: when it is built, when its facts change, and when the plugin is taken off."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any

from .. import messages
from ..compat import adapters, features, parallel, quantized_edits
from ..compat.engine import Engine
from ..compat.hooks import Call, points
from ..compat.hooks.call import HookContext
from ..compat.hooks.calls import EngineBuild
from ..compat.optimizers import master_weights
from ..compat.optimizers.adapter import OptimizerAdapter
from ..compat.optimizers.plain import PlainAdapter
from ..compat.optimizers.zero3 import Zero3Adapter
from ..compat.optimizers.zero12 import Zero12Adapter
from ..plan import PatchState, patches_for_any_run, uniform_plan
from ..settings import Settings
from ..utils import rendezvous
from ..utils.shadow import shadowed
from ..version import __version__
from . import announcing, chains, crashes, table_rows
from .dispatch import Function, Installer, also_through_proxy, reach, unless_compiling
from .handshake import Handshake
from .replacements import Replacements
from .state import KEY, EngineState, state_of

_engine_being_built: ContextVar[Any] = ContextVar("ds_gradfix_building", default=None)


@contextmanager
def _engines_step(state: EngineState, adapter: OptimizerAdapter) -> Iterator[None]:
    adapter.engine.raise_if_stopped()
    with shadowed(state, is_in_step=True):
        yield
    _note_quantized_weights(state)


def _note_quantized_weights(state: EngineState | None) -> None:
    if state and state.adapter and state.run and state.run.quantizes_weights:
        quantized_edits.watch(state.adapter)


def _as_step_of_engine(original: Function, dispatch: Function) -> Function:
    """Fabric steps the wrapper itself, and never the engine. The hooks on the engine's step must run all the same."""

    def step(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        own_step, state = functools.partial(dispatch, wrapper, *args, **kwargs), state_of(wrapper)
        if state is None or state.is_in_step or (adapter := state.adapter) is None or not adapter.step.backwards:
            return own_step()
        if adapter.engine.step_bypasses_hooks or not adapter.engine.at_boundary:
            return own_step()
        with _engines_step(state, adapter), shadowed(adapter, is_uncounted=True):
            return reach(points.ENGINE_STEP, state, functools.partial(reach, points.MODEL_STEP, state, own_step))

    return step


class Builder:
    """Gives each new engine its state and its plan, and plans again when the script changes the engine.

    Its `_around_*` methods wrap hook points outside their dispatchers, since they work before any chain exists.
    """

    def __init__(
        self, replacements: Replacements, settings: Callable[[], Settings], contexts: dict[str, HookContext]
    ) -> None:
        """`settings` gives those for the next engine, or raises if none may be built.

        `contexts` are those of the hooks on the process, which all engines share.
        """
        self._replacements, self._settings, self._process_contexts = replacements, settings, contexts
        self._warned_of_stock_engine = False
        self._states: weakref.WeakSet[EngineState] = weakref.WeakSet()
        self.latest: Callable[[], Any] = lambda: None
        self.installer = Installer(
            replacements,
            {
                points.PARSE_CONFIG: functools.partial(table_rows.around_config_parser, replacements, settings),
                **dict.fromkeys(
                    (points.SET_MASTER_WEIGHT, points.SET_GRADIENT),
                    functools.partial(master_weights.noting_writes, self._adapters),
                ),
                points.GATHER_FOR_SCRIPT: quantized_edits.noting_checksums,
                points.ENGINE_INIT: self._around_engine_init,
                points.MAKE_OPTIMIZER: self._around_late_optimizer,
                points.MAKE_SCHEDULER: self._before_scheduler,
                points.OPTIMIZER_INIT: self._around_optimizer_init,
                points.ZERO_GRAD: also_through_proxy,
                points.FORWARD: self._around_forward,
                **dict.fromkeys(
                    (points.PREPARE_MODULE, points.FETCH_MODULE, points.RELEASE_MODULE, points.RESET_TRACE),
                    unless_compiling,
                ),
                **dict.fromkeys((points.BACKWARD, points.SAVE_CHECKPOINT), self._following_facts),
                points.LOAD_CHECKPOINT: self._around_load,
                points.MODEL_STEP: self._around_model_step,
                points.OPTIMIZER_STEP: _as_step_of_engine,
            },
        )

    def _adapters(self) -> list[OptimizerAdapter]:
        return [state.adapter for state in self._states if state.adapter is not None]

    def release_engines(self) -> None:
        for state in self._states:
            for callback in state.callbacks:
                callback.detach()
            if state.adapter is not None:
                state.adapter.clear_verdict()

    def _around_engine_init(self, original: Function, dispatch: Function) -> Function:
        def __init__(raw: Any, *args: Any, **kwargs: Any) -> None:
            if not self._replacements.live or _engine_being_built.get() is raw:  # A subclass calls its base.
                return original(raw, *args, **kwargs)
            state = vars(raw)[KEY] = EngineState(self._settings(), self._replacements, self._process_contexts)
            engine, arguments = Engine(raw), (None, MethodType(original, raw), args, kwargs)
            engine.features.update(features.of_arguments(EngineBuild((), *arguments)))
            rendezvous.abandon_round_of_earlier_job()
            rendezvous.count_this_job()
            with ExitStack() as stack:
                stack.callback(_engine_being_built.reset, _engine_being_built.set(raw))
                for patch in patches_for_any_run(adapters.running_release(), state.settings):
                    wider = patch.around_build_if_enabled if patch.name in state.settings.enable else None
                    if around := wider or patch.around_build:
                        context = state.contexts[patch.name] = HookContext(patch.name, state.settings)
                        stack.enter_context(around(EngineBuild(((around, context),), *arguments), engine))
                try:
                    original(raw, *args, **kwargs)
                except Exception as error:
                    crashes.explain(error, state)
                    raise
            self._finish(engine, state)

        return __init__

    def _around_late_optimizer(self, original: Function, dispatch: Function) -> Function:
        """Some scripts build the engine without an optimizer, and have DeepSpeed configure one afterwards."""

        def method(raw: Any, /, *args: Any, **kwargs: Any) -> Any:
            state = state_of(raw)
            if state is None or _engine_being_built.get() is raw:
                return original(raw, *args, **kwargs)
            (engine := Engine(raw)).note_assigned_optimizer(None)
            if isinstance(state.adapter, PlainAdapter):
                return original(raw, *args, **kwargs)  # The next call finds the new one.
            state, token = self._start_anew(engine, state), _engine_being_built.set(raw)
            try:
                result = original(raw, *args, **kwargs)
            finally:
                _engine_being_built.reset(token)
            self._finish(engine, state)
            return result

        return method

    def _start_anew(self, engine: Engine, state: EngineState) -> EngineState:
        for callback in state.callbacks:
            callback.detach()
        fresh = vars(engine.raw)[KEY] = EngineState(state.settings, self._replacements, self._process_contexts)
        return fresh

    def _follow_assignment(self, engine: Engine, state: EngineState) -> None:
        """The script has put another optimizer into the engine."""
        state.optimizer = optimizer = engine.optimizer
        is_wrapper, adapter = adapters.is_deepspeeds_wrapper(optimizer), state.adapter
        if not hasattr(optimizer, "param_groups") or (adapter is not None and optimizer is adapter.wrapper):
            return
        if not (is_wrapper or adapter is None or isinstance(adapter, PlainAdapter)):
            return  # It may only pass each call on to DeepSpeed's wrapper. The next step shows that.
        engine.note_assigned_optimizer(adapters.user_optimizer_in(optimizer))
        if isinstance(adapter, PlainAdapter) and not is_wrapper:
            # One rank may do this alone, so the callbacks go on with their counts.
            adapter.take_over(optimizer)
            self._plan_again(state)
        else:
            self._finish(engine, self._start_anew(engine, state))

    def _before_scheduler(self, original: Function, dispatch: Function) -> Function:
        def method(raw: Any, /, *args: Any, **kwargs: Any) -> Any:
            if state_of(raw) is not None:
                Engine(raw).initial_lrs()
            return original(raw, *args, **kwargs)

        return method

    def _around_optimizer_init(self, original: Function, dispatch: Function) -> Function:
        """Plans as soon as the wrapper's class is known, because some patches act while the wrapper is built."""

        def __init__(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            raw = _engine_being_built.get()
            state = state_of(raw)
            if state is not None and state.adapter is None and (engine := Engine(raw)).user_optimizer is not None:
                adapter = adapters.adapter_for(engine, wrapper)
                if adapter is not None:
                    vars(wrapper)[KEY] = state
                    chains.make_plan(state, adapter)
            dispatch(wrapper, *args, **kwargs)

        return __init__

    def _finish(self, engine: Engine, state: EngineState) -> None:
        state.optimizer = engine.optimizer
        if engine.user_optimizer is None:
            return
        engine.note_launch_config()
        features.note_built(engine)
        identity = {"ds_gradfix": __version__, "deepspeed": adapters.running_release()}
        # A script may name a folder after each rank's clock.
        folders = {"journal": bool(state.settings.journal), "capture": bool(state.settings.capture)}
        handshake = Handshake(engine, {**identity, **dataclasses.asdict(state.settings), **folders})
        if not handshake.at_build():
            state.handshake_hooks = [
                points.BACKWARD.on(handshake.before_comparing, only=Zero12Adapter),
                points.FORWARD.on(handshake.before_comparing, only=Zero3Adapter),
                points.MODEL_STEP.on(handshake.before_step),
            ]
        if engine.is_pipeline:
            state.handshake_hooks = [*state.handshake_hooks, points.MODEL_STEP.on(self._share_facts_of_stages)]
        self._states.add(state)
        self.latest = weakref.ref(engine.raw)
        adapter = state.adapter or adapters.adapter_for(engine)
        if adapter is not None:
            if adapters.has_wrapper(engine):
                vars(engine.optimizer)[KEY] = state
            chains.make_plan(state, adapter)  # A wrapper has a plan already, but the features are known only now.
        if state.adapter is None:
            what = adapters.name_of_wrapper(engine)
            state.decisions = uniform_plan(PatchState.UNSUPPORTED, f"{what} is not covered")
            text = f"{what} is not covered, so this engine runs stock DeepSpeed. Use plain ZeRO to get the repairs."
            return messages.warn_or_raise(text, state.settings.strict)
        state.adapter.engine.count_as_training()
        if state.run and state.run.quantizes_weights:
            quantized_edits.watch(state.adapter)
            self.installer.wrap([points.GATHER_FOR_SCRIPT])
        announcing.announce(state)
        reach(points.BUILT, state)
        chains.start_training(state)
        self.installer.wrap(state.chains)

    def _share_facts_of_stages(self, step: Call, adapter: OptimizerAdapter) -> object:
        """Each stage sees only its own layers, and all must plan alike. The handshake is over by now."""
        engine, state = adapter.engine, state_of(adapter.engine.raw)
        assert state is not None
        stages = parallel.gather_over_model(engine, (engine.has_experts, engine.features, adapter.norms_in_a_step))
        for has_experts, features_of_stage, _ in stages:
            engine.learn_of_other_stages(has_experts, features_of_stage)
        state.handshake_hooks = ()
        self._plan_again(state)
        if len(counts := sorted({count for *_, count in stages})) > 1:
            cause = (
                f"The pipeline's stages have from {counts[0]} to {counts[-1]} parameter groups. DeepSpeed sums each "
                "group's gradient norm over all stages, so the job would hang. Give each stage as many groups."
            )
            engine.stop_or_warn("uneven-groups", cause, state.settings)
            engine.raise_if_stopped()
        return step.proceed()

    def _follow(self, raw: Any) -> EngineState | None:
        state = state_of(raw)
        if state is not None and vars(raw).get("optimizer") is not state.optimizer:
            self._follow_assignment(Engine(raw), state)
            state = state_of(raw)
        if state and state.adapter and state.adapter.history.last is None and state.adapter.engine.step_bypasses_hooks:
            announcing.warn_of_bypass(
                state, "The script has replaced the engine's _take_model_step", "Call the original from it."
            )
        self.follow_facts(state)
        return state

    def follow_facts(self, state: EngineState | None) -> None:
        if state and state.run and state.adapter and not state.adapter.engine.still_fits(state.run):
            self._plan_again(state)

    def _plan_again(self, state: EngineState) -> None:
        assert state.adapter is not None
        earlier = state.decisions
        chains.make_plan(state, state.adapter)
        self.installer.wrap(state.chains)
        announcing.warn_of_unrepaired(state, earlier)

    def _following_facts(self, original: Function, dispatch: Function) -> Function:
        """Catches up with the script's changes and any waiting update first, and explains a known crash."""

        def method(raw: Any, /, *args: Any, **kwargs: Any) -> Any:
            state = self._follow(raw)
            if state and state.adapter and state.adapter.training_loop:
                state.adapter.training_loop.catch_up()
            try:
                return dispatch(raw, *args, **kwargs)
            except Exception as error:
                crashes.explain(error, state)
                raise

        return method

    def _around_load(self, original: Function, dispatch: Function) -> Function:
        load = self._following_facts(original, dispatch)

        def method(raw: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = load(raw, *args, **kwargs)
            _note_quantized_weights(state_of(raw))
            self.follow_facts(state_of(raw))  # Some defects show only in a resume.
            return result

        return method

    def _around_forward(self, original: Function, dispatch: Function) -> Function:
        return unless_compiling(original, self._following_facts(original, dispatch))

    def _refuse_stock_engine(self, engine: Engine) -> None:
        if not self._warned_of_stock_engine:
            cause = (
                "This engine was built before ds_gradfix.apply(), so it runs stock DeepSpeed. "
                "Move apply() ahead of deepspeed.initialize(), or set DS_GRADFIX=1."
            )
            engine.stop_or_warn("late-apply", cause, self._settings())
            engine.raise_if_stopped()
            self._warned_of_stock_engine = True

    def _around_model_step(self, original: Function, dispatch: Function) -> Function:
        def step(raw: Any, *args: Any, **kwargs: Any) -> Any:
            if (state := state_of(raw)) and state.adapter and state.run and state.run.quantizes_weights:
                quantized_edits.note_feature(state.adapter)
            state = self._follow(raw)
            if state is None and self._replacements.live:
                self._refuse_stock_engine(Engine(raw))
            if state is None or state.adapter is None:
                return dispatch(raw, *args, **kwargs)
            is_replaced, last = state.optimizer is not state.adapter.wrapper, state.adapter.history.last
            with _engines_step(state, state.adapter):
                result = dispatch(raw, *args, **kwargs)
            if is_replaced and state.adapter.history.last is last:
                what = f"The script has replaced DeepSpeed's optimizer with a {type(state.optimizer).__name__}"
                announcing.warn_of_bypass(state, what, "Pass that optimizer to deepspeed.initialize() instead.")
            return result

        return step
