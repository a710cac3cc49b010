"""Plans an engine's patches, and puts everybody's hooks and listeners in their order."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ..callbacks import CALLBACKS
from ..callbacks.auditor import Audit
from ..callbacks.base import Callback
from ..callbacks.journal_fingerprints import JournalFingerprints
from ..callbacks.journal_recorder import JournalRecorder
from ..callbacks.layer_norms import LayerNormsCallback
from ..callbacks.spikes import Spikes
from ..compat import engines
from ..compat.hooks import points
from ..compat.hooks.call import Chain, HookContext
from ..compat.hooks.points import HookPoint, Hooks
from ..compat.optimizers import together
from ..compat.optimizers.adapter import OptimizerAdapter
from ..patches import PATCH_NAMES
from ..patches.patch import Patch, hooks_of
from ..plan import PatchState, plan, roles_disabled
from ..run_info import Role, Run
from ..step import Listener, Phase
from ..step.rules import RULES
from . import announcing, table_rows
from .dispatch import open_inner_points
from .state import KEY, EngineState


def make_plan(state: EngineState, adapter: OptimizerAdapter) -> None:
    run = engines.describe(adapter)
    state.adapter, state.run, state.decisions = adapter, run, plan(run.release, run, state.settings)
    link(state)


def patches_for_any_run(state: EngineState) -> list[Patch]:
    """Those that the release and the settings allow."""
    decisions = plan(engines.running_release(), None, state.settings)
    return [each.patch for each in decisions if each.state is PatchState.PENDING]


def start_training(state: EngineState) -> None:
    """Once the engine is built."""
    adapter, run = state.adapter, state.run
    assert adapter is not None and run is not None
    adapter.find_master_slices()  # before the script can move a parameter's data
    state.audit = Audit(adapter, run, state.settings)
    # The audit comes last: with strict it raises, and the others must have seen the step by then.
    spikes = Spikes(adapter, run, state.settings)
    state.callbacks = [
        *_recorders(state),
        spikes,
        *(kind(adapter, run, state.settings) for kind in CALLBACKS),
        state.audit,
    ]
    listeners: dict[Phase, list[Listener]] = defaultdict(list)
    for callback in state.callbacks:
        callback.run_local(callback.start)
        callback.renew_hooks = functools.partial(link, state)
        for phase, listener in callback.listeners().items():
            listeners[phase].append(listener)
    may_skip = any(Role.SKIP in each.patch.provides for each in state.decisions if each.state is PatchState.ACTIVE)
    rules = [make(state.settings) for make in RULES] if may_skip else []
    adapter.serve(rules, dict(listeners), roles_disabled(state.settings))
    link(state)


def _recorders(state: EngineState) -> Iterator[Callback]:
    """They come first, so that a step on which another watcher raises is still recorded."""
    adapter, run, settings = state.adapter, state.run, state.settings
    assert adapter is not None and run is not None and state.audit is not None
    if settings.layer_norms_every:
        yield LayerNormsCallback(adapter, run, settings)
    if settings.journal:
        yield (recorder := JournalRecorder(adapter, run, settings, state.decisions, state.contexts))
        state.audit.subscribers.append(recorder.note_audit)
        yield JournalFingerprints(adapter, run, settings, recorder.writer)


def link(state: EngineState) -> None:
    adapter, run = state.adapter, state.run
    assert adapter is not None and run is not None
    if not adapter.engine.exists:  # its watchers may be detached after it has gone
        return
    state.chains = _chains_of(state, _outermost_first(state, adapter, run))
    if not any(context.owner in PATCH_NAMES for _, context in state.chains.get(points.TORCH_ZERO_GRAD, ())):
        state.chains.pop(points.TORCH_ZERO_GRAD, None)  # torch is wrapped only where a repair needs it.
    adapter.muon_in_step = points.MUON_UPDATE in state.chains
    engine = adapter.engine
    cleared = (engine.model, engine.user_optimizer) if points.TORCH_ZERO_GRAD in state.chains else ()
    for owner in (*engine.routers, *cleared):
        vars(owner)[KEY] = state


def _chains_of(state: EngineState, hooks_by_owner: Iterable[tuple[str, Hooks]]) -> dict[HookPoint[Any, Any], Chain]:
    chains: dict[HookPoint[Any, Any], Chain] = {}
    for owner, hooks in hooks_by_owner:
        context = state.contexts.setdefault(owner, HookContext(owner, state.settings))
        for point, function, only in hooks:
            if isinstance(state.adapter, only):
                chains[point] = (*chains.get(point, ()), (function, context))
    return chains


def _outermost_first(state: EngineState, adapter: OptimizerAdapter, run: Run) -> Iterator[tuple[str, Hooks]]:
    yield "roll call", state.handshake_hooks
    yield "stop", table_rows.stop_hooks(state)
    yield "adapter", together.OUTSIDE_CALLBACKS
    yield from ((type(callback).__name__, callback.outer_hooks()) for callback in state.callbacks)
    yield "runtime", [adapter.step_point.on(open_inner_points), points.LOAD_CHECKPOINT.on(announcing.around_load)]
    yield "adapter", adapter.outer_hooks()
    yield from (
        (each.patch.name, hooks_of(each.affects, run)) for each in state.decisions if each.state is PatchState.ACTIVE
    )
    yield "adapter", adapter.inner_hooks()
    yield from ((type(callback).__name__, callback.inner_hooks()) for callback in state.callbacks)
