"""Plans an engine's patches, and puts everybody's hooks and listeners in their order."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ..audit import Audit
from ..compat import engines, seams, together
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Chain, HookContext
from ..compat.seams import Hooks, Seam
from ..diagnose import WATCHERS
from ..diagnose.watcher import Watcher
from ..facts import Job, Run
from ..journal.fingerprinter import Fingerprinter
from ..journal.keeper import Keeper
from ..layers.norms import LayerWatcher
from ..layers.spikes import Spikes
from ..patches import PATCH_NAMES
from ..patches.patch import Patch, hooks_of
from ..plan import State, jobs_disabled, plan
from ..step import Listener, Phase
from ..step.rules import RULES
from . import announcing
from .dispatch import open_inner_seams
from .state import KEY, EngineState


def make_plan(state: EngineState, adapter: OptimizerAdapter) -> None:
    run = engines.describe(adapter)
    state.adapter, state.run, state.decisions = adapter, run, plan(run.release, run, state.settings)
    link(state)


def patches_for_any_run(state: EngineState) -> list[Patch]:
    """Those that the release and the settings allow."""
    decisions = plan(engines.running_release(), None, state.settings)
    return [each.patch for each in decisions if each.state is State.PENDING]


def start_training(state: EngineState) -> None:
    """Once the engine is built."""
    adapter, run = state.adapter, state.run
    assert adapter is not None and run is not None
    adapter.find_master_slices()  # before the script can move a parameter's data
    state.audit = Audit(adapter, run, state.settings)
    # The audit comes last: with strict it raises, and the others must have seen the step by then.
    spikes = Spikes(adapter, run, state.settings)
    state.watchers = [
        *_recorders(state),
        spikes,
        *(kind(adapter, run, state.settings) for kind in WATCHERS),
        state.audit,
    ]
    listeners: dict[Phase, list[Listener]] = defaultdict(list)
    for watcher in state.watchers:
        watcher.attempt(watcher.start)
        watcher.renew_hooks = functools.partial(link, state)
        for phase, listener in watcher.listeners().items():
            listeners[phase].append(listener)
    may_skip = any(Job.SKIP in each.patch.does for each in state.decisions if each.state is State.ACTIVE)
    rules = [make(state.settings) for make in RULES] if may_skip else []
    adapter.serve(rules, dict(listeners), jobs_disabled(state.settings))
    link(state)


def _recorders(state: EngineState) -> Iterator[Watcher]:
    """They come first, so that a step on which another watcher raises is still recorded."""
    adapter, run, settings = state.adapter, state.run, state.settings
    assert adapter is not None and run is not None and state.audit is not None
    if settings.layer_norms_every:
        yield LayerWatcher(adapter, run, settings)
    if settings.journal:
        yield (keeper := Keeper(adapter, run, settings, state.decisions, state.contexts))
        state.audit.subscribers.append(keeper.note_audit)
        yield Fingerprinter(adapter, run, settings, keeper.writer)


def link(state: EngineState) -> None:
    adapter, run = state.adapter, state.run
    assert adapter is not None and run is not None
    if not adapter.engine.exists:  # its watchers may be detached after it has gone
        return
    state.chains = _chains_of(state, _outermost_first(state, adapter, run))
    if not any(context.owner in PATCH_NAMES for _, context in state.chains.get(seams.TORCH_ZERO_GRAD, ())):
        state.chains.pop(seams.TORCH_ZERO_GRAD, None)  # torch is wrapped only where a repair needs it.
    adapter.muon_in_step = seams.MUON_UPDATE in state.chains
    engine = adapter.engine
    cleared = (engine.model, engine.user_optimizer) if seams.TORCH_ZERO_GRAD in state.chains else ()
    for owner in (*engine.routers, *cleared):
        vars(owner)[KEY] = state


def _chains_of(state: EngineState, hooks_by_owner: Iterable[tuple[str, Hooks]]) -> dict[Seam[Any, Any], Chain]:
    chains: dict[Seam[Any, Any], Chain] = {}
    for owner, hooks in hooks_by_owner:
        context = state.contexts.setdefault(owner, HookContext(owner, state.settings))
        for seam, function, only in hooks:
            if isinstance(state.adapter, only):
                chains[seam] = (*chains.get(seam, ()), (function, context))
    return chains


def _outermost_first(state: EngineState, adapter: OptimizerAdapter, run: Run) -> Iterator[tuple[str, Hooks]]:
    yield "roll call", state.roll_call_hooks
    yield "adapter", together.OUTSIDE_WATCHERS
    yield from ((type(watcher).__name__, watcher.outer_hooks()) for watcher in state.watchers)
    yield "runtime", [adapter.step_seam.on(open_inner_seams), seams.LOAD_CHECKPOINT.on(announcing.around_load)]
    yield "adapter", adapter.outer_hooks()
    yield from (
        (each.patch.name, hooks_of(each.affects, run)) for each in state.decisions if each.state is State.ACTIVE
    )
    yield "adapter", adapter.inner_hooks()
    yield from ((type(watcher).__name__, watcher.inner_hooks()) for watcher in state.watchers)
