"""Follows a load, and finds out whether the repairs change a training that stock DeepSpeed has begun."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace

from .. import messages
from ..audit import state_file
from ..audit.state import KINDS
from ..compat import adapters, parallel
from ..compat.checkpoints import save_load
from ..compat.hooks import Call, Hooks, points
from ..compat.hooks.calls import Load, Save
from ..compat.optimizers.adapter import OptimizerAdapter
from ..patches import PATCH_NAMES, Patch, _stock_state
from ..plan import PatchState, plan
from ..run_info import Feature, Symptom
from ..terminal import NEXT_LINE
from ..utils.side_files import SideFileError
from ..version import __version__
from .state import EngineState, state_of

_STOP = "stock-checkpoint"
_NOISE = 2  # A squared norm may be so many times what Adam's state expects.
_TOO_LARGE = (
    "This checkpoint has no sign of the plugin's repairs. With {}, the gradient is {:.3g} times as large as Adam's "
    "state expects, so the next steps would be too large. Load it with load_optimizer_states=False, or warm up."
)


@dataclass
class _Watch:
    """These patches may enlarge the gradients. Each had acted so often when stock's checkpoint was loaded."""

    acted: dict[str, int] = field(default_factory=dict)


def _concerns_resume(patch: Patch) -> bool:
    return bool(patch.alters_resume or patch.fits_stocks_state or patch.enlarges_gradients)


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
    needs_mark = state.audit is None and any(_concerns_resume(each.patch) for each in state.decisions if each.affects)
    marks = [points.SAVE_CHECKPOINT.on(mark_checkpoint)] if needs_mark else []
    return [points.LOAD_CHECKPOINT.on(around_load), *marks]


def inner_hooks_for(state: EngineState) -> Hooks:
    """These run inside the patches' hooks, which have by then fitted the state to any known factor."""
    active = (each.patch for each in state.decisions if each.state is PatchState.ACTIVE)
    return [points.INNER_STEP.on(stop_oversized_steps)] if any(each.enlarges_gradients for each in active) else []


def stop_oversized_steps(inner_step: Call, adapter: OptimizerAdapter) -> object:
    if adapter.loss_scale_of_stock is None or not adapter.ranks_are_together:
        return inner_step.proceed()
    engine, state, watch = adapter.engine, state_of(adapter.engine.raw), inner_step.memory(_Watch)
    before, watch.acted = watch.acted, {}  # Only the first update after the load is compared.
    acted = [name for name, count in before.items() if state and state.times_acted()[name] > count]
    if before and parallel.on_any_rank(engine, bool(acted)):
        now, then = _stock_state.squared_norms(adapter)
        if parallel.on_any_rank(engine, now > _NOISE * then > 0):
            text = _TOO_LARGE.format(" or ".join(acted or before), (now / then) ** 0.5 if then else 1)
            engine.stop_or_warn(_STOP, text, inner_step.settings)
            engine.raise_if_stopped()
    return inner_step.proceed()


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
    is_stocks = state_file.may_lack(folder, [patch.name for patch in altering if not patch.enlarges_gradients])
    if adapter.ranks_are_together:  # Only the first rank's host is sure to have our files.
        is_stocks = parallel.all_ranks_are_here(engine, "origin", is_stocks) and is_stocks
    if is_stocks:
        watched = (patch.name for patch in altering if patch.enlarges_gradients)
        load.memory(_Watch).acted = {name: state.times_acted()[name] for name in watched}
        _take_over(load, adapter, altering)
    return result


def _altering_patches(state: EngineState, saved_release: str | None) -> list[Patch]:
    """Returns the patches that change this run's resume, and whose defect the saving release had too."""
    assert state.run is not None
    then = replace(state.run, release=saved_release or state.run.release)
    decisions = plan(state.run.release, state.run, replace(state.settings, observe=False))
    active = (each.patch for each in decisions if each.state is PatchState.ACTIVE and each.patch.needed(then))
    sure = (each for each in active if not each.enlarges_steps or each.always_affects_run(then))
    return list(filter(_concerns_resume, sure))


def _take_over(load: Load, adapter: OptimizerAdapter, altering: list[Patch]) -> None:
    engine, settings = adapter.engine, load.settings
    # Ranks that load at different times cannot agree on whose checkpoint it is.
    if adapter.ranks_are_together:
        lacked_scale = any(Symptom.LOSS_SCALE in patch.symptoms for patch in altering)
        adapter.loss_scale_of_stock = adapter.loss_scale if lacked_scale else 1.0
    changes = [f"{patch.alters_resume} ({patch.name})" for patch in altering if patch.alters_resume]
    text = NEXT_LINE.join(["This checkpoint has no sign of the plugin's repairs, so this changes:", *changes])
    if not changes or text in (told := load.memory(set[str])):
        return
    told.add(text)
    if adapter.ranks_are_together and any(patch.enlarges_steps for patch in altering):
        engine.stop_or_warn(_STOP, text, settings)
        engine.raise_if_stopped()
    elif not settings.observe:
        engine.warn(text)
