"""Tells the user what the plugin changes for an engine, and what it cannot repair."""

import dataclasses
from collections.abc import Iterator, Sequence

from .. import messages
from ..callbacks.clip_limit import describe_limit
from ..patches import post_clip_norm
from ..plan import Decision, PatchState, plan
from ..run_info import Harm, Run, name_stage
from ..settings import Settings
from ..terminal import NEXT_LINE
from ..version import __version__
from ..versions import is_tested
from . import table_rows
from .state import EngineState


def announce(state: EngineState) -> None:
    """Prints the start-up block."""
    adapter, run = state.adapter, state.run
    assert adapter is not None and run is not None
    headline = f"{__version__} on DeepSpeed {run.release}: {name_stage(run.stage)}, {run.precision}"
    lines = [adapter.engine.signed(headline), *describe_changes(run, state.settings), describe_limit(adapter)]
    messages.info(NEXT_LINE.join(lines))
    if not is_tested(run.release):
        messages.warn(f"DeepSpeed {run.release} has not been tested with this plugin. Run `ds-gradfix verify` once.")
    warn_of_unrepaired(state)


def describe_changes(run: Run, settings: Settings) -> Iterator[str]:
    """Yields a line for each patch that surely changes this run, or that would do so without `observe`."""
    if settings.observe:
        yield "observe is on, so nothing is changed."
    for decision in plan(run.release, run, dataclasses.replace(settings, observe=False)):
        patch = decision.patch
        if decision.state is not PatchState.ACTIVE or not _is_sure(decision, run):
            continue
        if patch is post_clip_norm.PATCH:
            moment = "after" if settings.grad_norm == "post_clip" else "before"
            yield f"grad_norm {'would be' if settings.observe else 'is'} the norm {moment} clipping. ({patch.name})"
        elif patch.harm is Harm.CRASH:
            outcome = "This run will crash" if settings.observe else "Crash prevented"
            yield f"{outcome}: {patch.summary} ({patch.name})"
        else:
            yield f"{'Would be repaired' if settings.observe else 'Repaired'}: {patch.summary} ({patch.name})"


def _is_sure(decision: Decision, run: Run) -> bool:
    """Any other active patch is merely armed: it waits for something that may never happen."""
    patch = decision.patch
    has_seen_feature = not patch.precondition and any(each.feature for each in decision.affects)
    return not patch.precaution and (has_seen_feature or patch.always_affects_run(run))


def warn_of_bypass(state: EngineState, cause: str, remedy: str) -> None:
    if not state.is_bypassed:
        state.is_bypassed = True
        messages.warn_or_raise(
            f"{cause}, so its steps are neither repaired nor checked. {remedy}", state.settings.strict
        )


def warn_of_unrepaired(state: EngineState, earlier: Sequence[Decision] = ()) -> None:
    """Leaves out the defects that an earlier plan has already warned of."""
    assert state.run is not None and state.adapter is not None
    table_rows.raise_if_stopped(state)
    known = {each.patch.name for each in earlier if each.state is PatchState.UNSUPPORTED}
    for each in state.decisions:
        if each.state is PatchState.UNSUPPORTED and each.patch.name not in known and not each.stops:
            trains = "trains" if is_tested(state.run.release) else "may train"
            what = f"{state.run.release} ({each.patch.name}). {each.reason}"
            if each.patch.harm is Harm.CRASH:
                text = f"This config may crash or hang on DeepSpeed {what}"
            else:
                text = f"This config {trains} wrongly on DeepSpeed {what}"
            messages.warn_or_raise(state.adapter.engine.signed(text), state.settings.strict)
