"""Follows a load, and finds out whether the repairs change a training that stock DeepSpeed has begun."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from .. import messages
from ..audit import state_file
from ..audit.state import KINDS
from ..compat import adapters, parallel
from ..compat.checkpoints import save_load
from ..compat.hooks import Hooks, points
from ..compat.hooks.calls import Load, Save
from ..compat.optimizers.adapter import OptimizerAdapter
from ..patches import PATCH_NAMES, Patch
from ..plan import PatchState, plan
from ..run_info import Feature
from ..terminal import NEXT_LINE
from ..utils.side_files import SideFileError
from ..version import __version__
from .state import EngineState, state_of

_STOP = "stock-checkpoint"


def mark_checkpoint(save: Save, adapter: OptimizerAdapter) -> object:
    """With the audit off, its file is written without fingerprints, or a resume would take it for stock's."""
    result, engine, settings = save.proceed(), adapter.engine, save.settings
    if messages.is_first_rank():
        releases = {"ds_gradfix": __version__, "deepspeed": adapters.running_release()}
        disabled = [name for name in settings.disable if name in PATCH_NAMES]
        saved = state_file.Saved(engine.steps_taken, releases, {}, [*KINDS], settings.observe, None, None, disabled)
        with suppress(SideFileError):
            state_file.write(save_load.folder_of_save(save, engine), saved)
    return result


def hooks_for(state: EngineState) -> Hooks:
    alters = (each.patch.alters_resume or each.patch.fits_stocks_state for each in state.decisions if each.affects)
    marks = [points.SAVE_CHECKPOINT.on(mark_checkpoint)] if state.audit is None and any(alters) else []
    return [points.LOAD_CHECKPOINT.on(around_load), *marks]


def around_load(load: Load, adapter: OptimizerAdapter) -> object:
    result, engine = load.proceed(), adapter.engine
    state, folder = state_of(engine.raw), save_load.folder_of_load(load, result)
    if folder is None:
        return result
    result[1].pop(save_load.CONFIG_NOTE, None)  # The script gets what stock would give it.
    adapter.loss_scale_of_stock = None
    if state is None or load.module_only or not load.with_optimizer:
        return result
    engine.features.add(Feature.RESUME)
    if not (altering := _altering_patches(state, save_load.saved_release(result))):
        return result
    is_stocks = state_file.may_lack(folder, [patch.name for patch in altering])
    if adapter.ranks_are_together:  # Only the first rank's host is sure to have our files.
        is_stocks = not parallel.on_any_rank(engine, not is_stocks)
    if is_stocks:
        _take_over(load, adapter, altering)
    return result


def _altering_patches(state: EngineState, saved_release: str | None) -> list[Patch]:
    """Returns the patches that surely change this run, and whose defect the saving release had too."""
    assert state.run is not None
    then = replace(state.run, release=saved_release or state.run.release)
    decisions = plan(state.run.release, state.run, replace(state.settings, observe=False))
    active = (each.patch for each in decisions if each.state is PatchState.ACTIVE and each.patch.needed(then))
    sure = (each for each in active if not each.enlarges_steps or each.always_affects_run(then))
    return [each for each in sure if each.alters_resume or each.fits_stocks_state]


def _take_over(load: Load, adapter: OptimizerAdapter, altering: list[Patch]) -> None:
    engine, settings = adapter.engine, load.settings
    # Ranks that load at different times cannot agree on whose checkpoint it is.
    if adapter.ranks_are_together:
        adapter.loss_scale_of_stock = adapter.loss_scale
    changes = [f"{patch.alters_resume} ({patch.name})" for patch in altering if patch.alters_resume]
    text = NEXT_LINE.join(["This checkpoint has no sign of the plugin's repairs, so this changes:", *changes])
    if adapter.ranks_are_together and any(patch.enlarges_steps for patch in altering):
        engine.stop_or_warn(_STOP, text, settings)
        engine.raise_if_stopped()
    elif changes and not settings.observe and text not in (told := load.memory(set[str])):
        told.add(text)
        engine.warn(text)
