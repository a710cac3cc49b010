"""Plans an engine's patches, makes its callbacks, and puts all their hooks in order."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..callbacks import CALLBACKS
from ..callbacks.base import Host
from ..compat import adapters
from ..compat.hooks import HookPoint, Hooks, points
from ..compat.hooks.call import Chain, HookContext
from ..compat.optimizers import together
from ..compat.optimizers.adapter import OptimizerAdapter
from ..patches.patch import hooks_of
from ..plan import PatchState, plan, roles_disabled
from ..run_info import Role, Run
from ..step import Listener, Phase
from ..step.rules import RULES
from . import resuming, table_rows
from .dispatch import open_inner_points
from .state import KEY, EngineState


def make_plan(state: EngineState, adapter: OptimizerAdapter) -> None:
    run = adapters.describe(adapter)
    state.adapter, state.run, state.decisions = adapter, run, plan(run.release, run, state.settings)
    build_chains(state)


def start_training(state: EngineState) -> None:
    """Call it once the engine is built."""
    adapter, run, settings = state.adapter, state.run, state.settings
    assert adapter is not None and run is not None
    adapter.find_master_slices()  # The script may move a parameter's data later.
    state.callbacks = [kind(adapter, run, settings) for kind in CALLBACKS if kind.is_wanted(settings)]
    renew_hooks = functools.partial(build_chains, state)
    host = Host(state.callbacks, state.decisions, state.contexts, renew_hooks, state.times_acted)
    listeners: dict[Phase, list[Listener]] = defaultdict(list)
    for callback in state.callbacks:
        callback.host = host
        callback.run_local(callback.start)
        for phase, listener in callback.listeners().items():
            listeners[phase].append(listener)
    may_skip = any(Role.SKIP in each.patch.provides for each in state.decisions if each.state is PatchState.ACTIVE)
    rules = [functools.partial(rule, settings) for rule in RULES] if may_skip else []
    adapter.configure(rules, dict(listeners), roles_disabled(settings))
    build_chains(state)


def build_chains(state: EngineState) -> None:
    adapter, run = state.adapter, state.run
    assert adapter is not None and run is not None
    engine = adapter.engine
    if not engine.exists:  # Its callbacks may be detached after it has gone.
        return
    chains: dict[HookPoint[Any, Any], Chain] = {}
    for name, hooks in _outermost_first(state, adapter, run):
        context = state.contexts.setdefault(name, HookContext(name, state.settings))
        for point, function, only in hooks:
            if isinstance(adapter, only):
                chains[point] = (*chains.get(point, ()), (function, context))
    state.chains, adapter.muon_in_step = chains, points.MUON_UPDATE in chains
    adapter.around_drop = chains.get(points.DROP_SUMS, ())
    # A dispatcher finds the chains on the object whose method is called.
    for owner in (*engine.routers, *adapter.gatherers):
        vars(owner)[KEY] = state


def _outermost_first(state: EngineState, adapter: OptimizerAdapter, run: Run) -> Iterator[tuple[str, Hooks]]:
    active = [each for each in state.decisions if each.state is PatchState.ACTIVE]
    yield "handshake", state.handshake_hooks
    yield "stop", table_rows.stop_hooks(state)
    yield "adapter", together.OUTSIDE_CALLBACKS
    yield from ((type(callback).__name__, callback.outer_hooks()) for callback in state.callbacks)
    yield "runtime", [adapter.step_point.on(open_inner_points), *resuming.hooks_for(state)]
    yield "adapter", adapter.outer_hooks()
    yield from ((each.patch.name, hooks_of(each.affects, run)) for each in active)
    yield "runtime", resuming.inner_hooks_for(state)
    yield "adapter", adapter.inner_hooks()
    yield from ((type(callback).__name__, callback.inner_hooks()) for callback in state.callbacks)
