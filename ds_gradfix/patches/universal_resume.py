"""A universal load leaves buffers and frozen weights out, and gives a group the settings and step count of another.

After the load, we set each of these to what the checkpoint records under the same names. So a right load stays right.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from .. import messages
from ..compat.checkpoints import universal
from ..compat.checkpoints.universal import SavedGroup, UniversalCheckpoint
from ..compat.hooks import points
from ..compat.hooks.calls import Load
from ..compat.optimizers.adapter import OptimizerAdapter
from ..compat.optimizers.zero3 import Zero3Adapter
from ..errors import GradfixError
from ..run_info import Family, Run, Symptom
from ..utils.buffers import is_writable
from ..utils.lazy import torch
from ..utils.types import Tensor
from .patch import EVERY_RELEASE, Affected, Patch

_NO_SOURCE = "Put the checkpoint that it was made from beside it, or convert and load with DeepSpeed 0.20.4 or later."


def _fill(load: Load, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for tensor, saved in pairs:
        if tensor.shape == saved.shape and is_writable(tensor):
            with torch.no_grad():
                tensor.copy_(saved)
            load.acted()


def load_frozen(load: Load, adapter: OptimizerAdapter) -> object:
    result = load.proceed()
    if load.found_checkpoint(result):
        pairs = UniversalCheckpoint(result[0]).frozen_weights(adapter)
        _fill(load, ((weight.detach(), saved) for weight, saved in pairs if saved.is_floating_point()))
        if isinstance(adapter, Zero3Adapter):
            adapter.drop_secondary_copies()
    return result


def load_buffers(load: Load, adapter: OptimizerAdapter) -> object:
    result = load.proceed()
    if load.found_checkpoint(result):
        checkpoint = UniversalCheckpoint(result[0])
        _fill(load, checkpoint.buffers(adapter.engine))
        if lost := checkpoint.lost_buffers():
            what = f"the pipeline's {len(lost)} buffers, such as {lost[0]}"
            raise GradfixError(load.settings.word_stop(PATCH.name, f"{checkpoint.folder} lacks {what}. {_NO_SOURCE}"))
    return result


def load_groups(load: Load, adapter: OptimizerAdapter) -> object:
    before = [universal.settings_of(group) for group in adapter.inner.param_groups]
    result = load.proceed()
    if not load.found_checkpoint(result):
        return result
    checkpoint, groups = UniversalCheckpoint(result[0]), adapter.inner.param_groups
    # Some releases load the optimizer's state even if they are told not to. What they have loaded is a new object.
    has_state = any(group.get(key) is not value for group, old in zip(groups, before) for key, value in old.items())
    has_schedule = adapter.engine.scheduler is not None and load.with_scheduler and not load.module_only
    if not (has_state or has_schedule):
        return result
    saved = checkpoint.groups()
    origins = _origins(adapter, saved)
    if has_state:
        for group, old, origin in zip(groups, before, origins):
            if origin is not None and origin.settings is not None:
                unread = {key: group[key] for key in origin.unreadable if key in group}
                load.acted(_restore_settings(group, {**old, **unread, **copy.deepcopy(origin.settings)}))
        load.acted(_restore_step_counts(adapter, checkpoint.step_counts()))
        if any(each.settings is None for each in saved):
            what = "only the first pipeline stage's optimizer settings"
            messages.info(
                f"{checkpoint.folder} has {what}, and all stages get them. Do your stages differ? {_NO_SOURCE}"
            )
    if has_schedule and all(origins):
        load.acted(_restore_schedule(adapter.engine.scheduler, list(filter(None, origins))))
    return result


def _origins(adapter: OptimizerAdapter, saved: list[SavedGroup]) -> list[SavedGroup | None]:
    """Returns the saved group that held each group's parameters, or None where that is ambiguous."""
    empty = (each for each in saved if not each.names and each.is_of_loaded_file)
    origins: list[SavedGroup | None] = []
    for index, names in enumerate(universal.names_by_group(adapter)):
        if not names:
            origins.append(next(empty, None))
            continue
        # A tied weight is in a group of each stage that uses it, so a group with just these names comes first.
        holders = [each for each in saved if each.names == names] or [each for each in saved if each.names & names]
        unread = {key for each in holders for key in each.unreadable}
        settings = (each.settings for each in holders if each.settings is not None)
        known = [{key: each[key] for key in each.keys() - unread} for each in settings]
        if not all(_same(known[0], other) for other in known[1:]):
            adapter.engine.warn(
                f"Parameter group {index} holds parameters that were saved with different optimizer settings, and has "
                "the ones that DeepSpeed's load gave it. Keep the saved groups, or set its settings after the load."
            )
            origins.append(None)
        else:
            # Several holders are known to agree only if the settings of all of them were saved.
            origins.append(holders[0] if holders and len(holders) in (1, len(known)) else None)
    return origins


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if torch.is_tensor(one) and torch.is_tensor(other):
        return bool(torch.equal(one.cpu(), other.cpu()))
    equal: Any = one is other or one == other
    return bool(equal.all() if hasattr(equal, "all") else equal)  # A group may hold an array.


def _restore_settings(group: dict[str, Any], settings: dict[str, Any]) -> bool:
    """Returns whether the group had other settings."""
    loaded = universal.settings_of(group)
    if _same(loaded, settings):
        return False
    for key in loaded.keys() - settings.keys():
        del group[key]
    group.update(settings)
    return True


def _restore_step_counts(adapter: OptimizerAdapter, saved: dict[str, int]) -> bool:
    """Each count needs its own tensor, since every sub-group adds to it. Returns whether any count changed."""
    changed = False
    seen: list[object] = []
    for master, names in zip(adapter.masters(), universal.names_by_master(adapter)):
        counts = {saved[name] for name in names if name in saved}
        for state in (inner.state.get(master, {}) for inner in adapter.inner_optimizers):
            if (loaded := state.get("step")) is not None:
                count = min(counts) if len(counts) == 1 else int(loaded)
                is_shared = torch.is_tensor(loaded) and any(loaded is each for each in seen)
                seen.append(loaded)
                if is_shared or count != int(loaded):
                    state["step"], changed = torch.full_like(loaded, count) if torch.is_tensor(loaded) else count, True
    return changed


def _restore_schedule(scheduler: Any, origins: list[SavedGroup]) -> bool:
    """Returns whether the scheduler's groups had to be reordered."""
    if all(each.is_of_loaded_file and each.place == (index, len(origins)) for index, each in enumerate(origins)):
        return False
    saved = [(each.schedule, each.place) for each in origins]
    scheduler.load_state_dict(universal.regrouped_schedule(scheduler.state_dict(), saved))
    return True


def _is_universal(run: Run) -> bool:
    return run.is_on("checkpoint.load_universal") and run.stage > 0


_BUFFERS, _GROUPS = [points.LOAD_CHECKPOINT.on(load_buffers)], [points.LOAD_CHECKPOINT.on(load_groups)]
_FROZEN = [points.LOAD_CHECKPOINT.on(load_frozen)]

PATCH = Patch(
    name="universal-resume",
    summary="Buffers and frozen weights are not loaded, and a parameter group gets the settings of another.",
    affects=(
        Affected((">=0.12.3,<=0.19.9",), "a universal checkpoint with buffers", _is_universal, _BUFFERS, "buffers"),
        Affected(
            (">=0.12.3,<=0.20.3",),
            "a universal checkpoint of a pipeline with buffers",
            lambda run: _is_universal(run) and run.pipeline,
            _BUFFERS,
            name="pipeline buffers",
        ),
        Affected(
            (">=0.14.1,<=0.20.3",),
            "a universal checkpoint under ZeRO-1/2",
            lambda run: _is_universal(run) and run.family in (Family.ZERO12, Family.BF16),
            _GROUPS,
            name="order",
        ),
        Affected(
            (">=0.18.0,<=0.20.3",),
            "a universal checkpoint under ZeRO-3",
            lambda run: _is_universal(run) and run.family is Family.ZERO3,
            _GROUPS,
            name="groups",
        ),
        Affected(EVERY_RELEASE, "a universal checkpoint with frozen weights", _is_universal, _FROZEN, "frozen"),
    ),
    precondition="the model has buffers or frozen weights, or the groups or pipeline stages differ in their settings",
    symptoms=(Symptom.RESUME, Symptom.UPDATE),
)
