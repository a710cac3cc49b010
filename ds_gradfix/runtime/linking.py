"""Plans an engine's patches, and puts everybody's hooks and listeners in their order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..audit import Audit
from ..compat import engines
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Chain, HookContext
from ..compat.seams import Hooks, Seam
from ..diagnose import WATCHERS
from ..facts import Job, Run
from ..patches.patch import hooks_of
from ..plan import State, jobs_disabled, plan
from ..step import Listener, Phase
from ..step.rules import RULES
from .dispatch import open_inner_seams
from .state import KEY, EngineState


def make_plan(state: EngineState, adapter: OptimizerAdapter) -> None:
    run = engines.describe(adapter)
    state.adapter, state.run, state.decisions = adapter, run, plan(run.release, run, state.settings)
    link(state)


def start_training(state: EngineState) -> None:
    """Once the engine is built."""
    adapter, run = state.adapter, state.run
    assert adapter is not None and run is not None
    adapter.find_master_slices()  # before the script can move a parameter's data
    state.audit = Audit(adapter, run, state.settings)
    # The audit comes last: with strict it raises, and the others must have seen the step by then.
    state.watchers = [*(kind(adapter, run, state.settings) for kind in WATCHERS), state.audit]
    listeners: dict[Phase, list[Listener]] = defaultdict(list)
    for watcher in state.watchers:
        watcher.attempt(watcher.start)
        for phase, listener in watcher.listeners().items():
            listeners[phase].append(listener)
    may_skip = any(Job.SKIP in each.patch.does for each in state.decisions if each.state is State.ACTIVE)
    rules = [make(state.settings) for make in RULES] if may_skip else []
    adapter.serve(rules, dict(listeners), jobs_disabled(state.settings))
    link(state)


def link(state: EngineState) -> None:
    adapter, run = state.adapter, state.run
    assert adapter is not None and run is not None
    chains: dict[Seam[Any, Any], Chain] = {}
    for owner, hooks in _outermost_first(state, adapter, run):
        context = state.contexts.setdefault(owner, HookContext(owner, state.settings))
        for seam, function, only in hooks:
            if isinstance(adapter, only):
                chains[seam] = (*chains.get(seam, ()), (function, context))
    state.chains = chains
    for router in adapter.engine.routers:
        vars(router)[KEY] = state


def _outermost_first(state: EngineState, adapter: OptimizerAdapter, run: Run) -> Iterator[tuple[str, Hooks]]:
    yield "roll call", state.roll_call_hooks
    yield from ((type(watcher).__name__, watcher.outer_hooks()) for watcher in state.watchers)
    yield "runtime", [adapter.step_seam.on(open_inner_seams)]
    yield "adapter", adapter.outer_hooks()
    yield from (
        (each.patch.name, hooks_of(each.affects, run)) for each in state.decisions if each.state is State.ACTIVE
    )
    yield "adapter", adapter.inner_hooks()
    yield from ((type(watcher).__name__, watcher.inner_hooks()) for watcher in state.watchers)
