"""Says what was decided for an engine."""

from __future__ import annotations

from collections.abc import Sequence

from .. import messages
from ..audit import state_file
from ..callbacks.clip_limit import describe_limit
from ..compat.checkpoints import save_load
from ..compat.hooks.calls import Load
from ..compat.optimizers.adapter import OptimizerAdapter
from ..plan import Decision, PatchState
from ..version import __version__
from ..versions import is_tested
from . import table_rows
from .state import EngineState, state_of


def announce(state: EngineState) -> None:
    adapter, run = state.adapter, state.run
    assert adapter is not None and run is not None
    active = [decision.patch.name for decision in state.decisions if decision.state is PatchState.ACTIVE]
    patches = ", ".join(active) or "none"
    if state.settings.observe:
        held_back = [each.patch.name for each in state.decisions if each.state is PatchState.DISABLED and each.affects]
        patches = f"none, as observe is on. Without it: {', '.join(held_back) or 'none'}"
    headline = f"{__version__} on DeepSpeed {run.release}: stage {run.stage}, {run.precision}, {run.family.value}"
    messages.info(f"{adapter.engine.signed(headline)}\n  patches: {patches}\n  {describe_limit(adapter)}")
    if not is_tested(run.release):
        messages.warn(f"DeepSpeed {run.release} has not been tested with this plugin. Run `ds-gradfix verify` once.")
    warn_of_unrepaired(state)


def around_load(load: Load, adapter: OptimizerAdapter) -> object:
    """Says once what the repairs change for a run that stock DeepSpeed has begun."""
    result, state, told = load.proceed(), state_of(adapter.engine.raw), load.memory(set[str])
    folder = save_load.folder_of_load(load, result)
    if folder is not None:
        result[1].pop(save_load.CONFIG_NOTE, None)  # The script gets what stock would give it.
    if state is None or folder is None or load.module_only or not load.with_optimizer:
        return result
    active = (each for each in state.decisions if each.state is PatchState.ACTIVE and each.patch.alters_resume)
    altering = (each.patch for each in active if not all(affected.only_guards for affected in each.affects))
    changes = [f"{patch.alters_resume} ({patch.name})" for patch in altering]
    if (news := [each for each in changes if each not in told]) and state_file.may_be_stocks(folder):
        told.update(news)
        headline = "No sign shows that this checkpoint was trained with the plugin's repairs. If it was not, then:"
        adapter.engine.warn("\n  ".join([headline, *news]))
    return result


def warn_of_bypass(state: EngineState, cause: str, remedy: str) -> None:
    if not state.is_bypassed:
        state.is_bypassed = True
        messages.warn_or_raise(
            f"{cause}, so its steps are neither repaired nor checked. {remedy}", state.settings.strict
        )


def warn_of_unrepaired(state: EngineState, earlier: Sequence[Decision] = ()) -> None:
    """Leaves out those of an earlier plan."""
    assert state.run is not None and state.adapter is not None
    table_rows.raise_if_stopped(state)
    known = {each.patch.name for each in earlier if each.state is PatchState.UNSUPPORTED}
    for each in state.decisions:
        if each.state is PatchState.UNSUPPORTED and each.patch.name not in known and not each.stops:
            trains = "trains" if is_tested(state.run.release) else "may train"
            text = f"This config {trains} wrongly on DeepSpeed {state.run.release} ({each.patch.name}). {each.reason}"
            messages.warn_or_raise(state.adapter.engine.signed(text), state.settings.strict)
