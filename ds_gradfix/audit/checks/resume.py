"""Checks that a load brings back what the save held."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ... import messages
from ...compat import adapters
from ...compat.checkpoints import save_load
from ...compat.checkpoints.state_dicts import has_own_state_dict
from ...compat.hooks import Hooks, points
from ...compat.hooks.calls import Load, Save
from ...compat.optimizers.adapter import OptimizerAdapter
from ...fingerprint.compare import compare
from ...fingerprint.parameter_stats import plain_name
from ...fingerprint.sketch import WIDTH
from ...patches import PATCH_NAMES, _missed_steps
from ...run_info import Role, Symptom
from ...terminal import inert
from ...utils.introspection import script_overrides
from ...utils.lazy import torch
from ...utils.naming import grouped
from ...utils.side_files import SideFileError, discard, read_json
from ...utils.types import Tensor
from ...version import __version__
from .. import state_file
from ..audited_step import AuditedStep
from ..record import AuditRecord, AuditReport, Discrepancy, percent
from ..state import (
    BUFFERS,
    MASTERS,
    STATE_DICT,
    STATE_KEYS,
    SUMMATION,
    WEIGHTS,
    StateFingerprints,
    TensorFingerprint,
    left_out,
    take_state,
)
from ._groups import MISSED, Groups, differences, join_groups, missed_by_name, own_groups
from .base import Check

_SETTINGS = "resume-settings"  # The tensors can pass while this part is not judged.
_ROUNDOFF = {"float32": 0.0, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_CONSEQUENCES = {
    "weights": "The model is not the one that was saved.",
    "master weights": "The next step will put these in place of the loaded weights.",
    "optimizer states": "The optimizer does not go on from where it was.",
    "buffers": "The model is not the one that was saved.",
}


class ResumeCheck(Check):
    """Each save writes fingerprints beside the checkpoint, and each load is compared with them.

    Only the first rank touches that file, since the others may not see its disk.
    """

    name = "resume"
    _told_of_failed_write = False
    _resumed_at = 0
    _inherited_repairs: Mapping[str, int] = {}  # The loaded checkpoint's file lists these.

    def start(self, report: AuditReport) -> None:
        self._launch_limit = self.adapter.engine.configured_clip_limit  # A script may write to the config in mid-run.
        self._names_at_build = {id(param): name for param, name in self.host.names().items()}

    def _shared_names(self) -> dict[Tensor, str]:
        """Leave out parameters that have been added since the build, as one rank alone may have done that."""
        ids, names = self._names_at_build, set(self._names_at_build.values())
        return {param: name for param, name in self.host.names().items() if id(param) in ids or name in names}

    def outer_hooks(self, audited: AuditedStep | None) -> Hooks:
        return [points.SAVE_CHECKPOINT.on(self._around_save)]

    def _around_save(self, save: Save, adapter: OptimizerAdapter) -> object:
        folder = save_load.folder_of_save(save, adapter.engine)
        if messages.is_first_rank():
            discard(folder / state_file.NAME)  # An earlier file must never stand beside a later checkpoint.
        result = save.proceed()
        self.host.run_collective(lambda: self._write_file(save, folder))
        return result

    def _write_file(self, save: Save, folder: Path) -> None:
        adapter, names = self.adapter, self._shared_names()
        if save.leaves_out_frozen:
            names = {param: name for param, name in names.items() if param.requires_grad}
        state = take_state(self.host.exchange, adapter, names, as_saved=True)
        groups = join_groups(self.host.exchange, adapter, own_groups(adapter, names))
        if not messages.is_first_rank():
            return
        releases = {"ds_gradfix": __version__, "deepspeed": adapters.running_release(), "torch": str(torch.__version__)}
        step, observed = adapter.engine.steps_taken, save.settings.observe
        since, inherited = self._resumed_at, self._inherited_repairs
        repairs = {name: min(since, inherited.get(name, since)) for name in self.host.applied_patches()}
        disabled = [name for name in save.settings.disable if name in PATCH_NAMES]
        facts = observed, self._launch_limit, repairs, disabled, groups.of_first if groups.are_alike else ()
        saved = state_file.Saved(step, releases, state, left_out(adapter), *facts)
        try:
            state_file.write(folder, saved)
        except SideFileError as problem:
            if not self._told_of_failed_write:
                self._told_of_failed_write = True
                consequence = "The checkpoint does not need it, but a resume from it will not be audited."
                adapter.engine.warn(f"{problem}. {consequence}")

    def before_load(self) -> None:
        self._limit_before_load = self.adapter.clip_limit
        self._groups_before_load = own_groups(self.adapter, self._shared_names())

    def after_load(self, audited: AuditedStep | None, record: AuditRecord | None) -> None:
        self._resumed_at = self.adapter.engine.steps_taken
        if record is None:
            self._inherited_repairs = {}

    def judge_load(self, load: Load, folder: Path, saved_config: Mapping[str, Any], report: AuditReport) -> None:
        adapter = self.adapter
        report.checks.append(self.name)
        self._inherited_repairs = {}
        loaded = take_state(self.host.exchange, adapter, self._shared_names())
        groups = join_groups(self.host.exchange, adapter, own_groups(adapter, self._shared_names()))
        before = join_groups(self.host.exchange, adapter, self._groups_before_load)
        try:
            saved = state_file.read(folder) if messages.is_first_rank() else None
        except SideFileError as problem:
            adapter.engine.warn(f"{problem}, so this resume is not audited. The checkpoint does not need that file.")
            report.not_judged[self.name] = str(problem)
            return
        if saved is not None:
            self._inherited_repairs = saved.repairs or {}
        saved_limit = saved.configured_clip_limit if saved else None
        self._judge_clip_limit(saved_config.get("gradient_clipping") if saved_limit is None else saved_limit, report)
        if saved is None:
            report.not_judged[self.name] = f"the checkpoint has no {state_file.NAME}"
        elif load.own_loader is not None:
            report.not_judged[self.name] = "the script loads the weights with a function of its own"
        else:
            whole = save_load.is_whole(load, adapter.engine)
            self._judge_tensors(saved, _errors(saved.state, loaded, whole), folder, report)
            if reason := _what_is_uncompared(saved.state, loaded, whole):
                report.not_judged[self.name] = reason
            if unseen := [kind for kind in saved.left_out if (whole or kind == WEIGHTS) and kind != STATE_DICT]:
                report.not_judged.setdefault(self.name, f"some saved tensors cannot be compared: {', '.join(unseen)}")
            if load.with_optimizer and not load.module_only:
                self._judge_groups(load, folder, saved, before, groups, report)

    def _judge_groups(
        self, load: Load, folder: Path, saved: state_file.Saved, before: Groups, loaded: Groups, report: AuditReport
    ) -> None:
        adapter = self.adapter
        if not missed_by_name(saved.groups).keys() & missed_by_name(loaded.of_first).keys():
            report.not_judged[_SETTINGS] = f"{state_file.NAME} has no settings or step counts for these parameters"
            return
        is_custom = STATE_DICT in saved.left_out or has_own_state_dict(adapter)
        is_custom |= load.with_scheduler and script_overrides(adapter.engine.scheduler, "load_state_dict")
        wrong = []
        for each in differences(saved.groups, before, loaded, adapter.has_flat_masters):
            if is_custom or each.may_be_meant:
                report.not_judged[_SETTINGS] = f"the script may mean it that the {each.text}"
            elif each.key == MISSED and not self._can_load_missed_steps(load, folder, saved):
                report.not_judged[_SETTINGS] = f"{_missed_steps.FILE} is not in use, so the {each.text}"
            else:
                wrong.append(each)
        if wrong:
            names = list(dict.fromkeys(name for each in wrong for name in each.names))
            headline = f"after the load, the optimizer's {wrong[0].text}."
            others = dict.fromkeys(inert(each.key) for each in wrong if each.key != wrong[0].key)
            explanation = f"These differ too: {', '.join(others)}." if others else _CONSEQUENCES["optimizer states"]
            report.faults.append(Discrepancy(self.name, Symptom.RESUME, names, headline, explanation))

    def _can_load_missed_steps(self, load: Load, folder: Path, saved: state_file.Saved) -> bool:
        """A checkpoint may be used without that file, or without the patch that reads it."""
        if load.settings.observe or Role.PRESERVE_FROZEN in self.adapter.roles_disabled:
            return False
        with suppress(SideFileError):
            path = save_load.side_file(folder, _missed_steps.FILE)
            stored = read_json(path, lambda it: (it["step"], {plain_name(k): v for k, v in it["missed"].items()}))
            return stored == (saved.step, {name: lag for name, lag in missed_by_name(saved.groups).items() if lag})
        return False

    def _judge_clip_limit(self, in_saved_config: object, report: AuditReport) -> None:
        """Under the same config, the saved limit is one that the script has set in mid-run, and it may come back."""
        now, before, configured = self.adapter.clip_limit, self._limit_before_load, self._launch_limit
        if now not in (before, configured) and in_saved_config not in (None, configured):
            headline = f"the load has changed the clip limit from {before:g} to {now:g}."
            explanation = "The checkpoint overrules the config."
            report.faults.append(Discrepancy(self.name, Symptom.CLIP_LIMIT, [], headline, explanation))

    def _judge_tensors(
        self, saved: state_file.Saved, errors: dict[str, dict[str, float]], folder: Path, report: AuditReport
    ) -> None:
        is_custom = STATE_DICT in saved.left_out or has_own_state_dict(self.adapter)
        differing = [what for what, by_name in errors.items() if any(by_name.values())]
        for what in differing:
            off = {label: error for label, error in errors[what].items() if error}
            names = list(dict.fromkeys(label.partition("@")[0] for label in off))
            if is_custom:
                report.not_judged[self.name] = (
                    f"the script has its own way to save or load the {what}: {grouped(names)}"
                )
                continue
            worst, explanation = max(off.values()), _CONSEQUENCES[what]
            extent = f", by up to {percent(worst)}" if math.isfinite(worst) else ""
            headline = f"the loaded {what} differ from the saved ones{extent}: {grouped(names)}."
            if what == differing[-1]:
                path = save_load.side_file(folder, state_file.NAME)
                explanation += (
                    f" {inert(str(path))} was written at step {saved.step}, with DeepSpeed "
                    f"{saved.releases.get('deepspeed')}. If the checkpoint was rewritten since, on purpose, "
                    "delete that file."
                )
            report.faults.append(Discrepancy(self.name, Symptom.RESUME, names, headline, explanation))


def _error(saved: TensorFingerprint, loaded: TensorFingerprint | None) -> float:
    """Return the relative error, or 0 if it is within rounding. A missing tensor counts as zeros."""
    loaded = loaded or TensorFingerprint(saved.dtype, [0.0] * (WIDTH + 1))
    pair = compare(saved.values, loaded.values)
    if not math.isfinite(pair.distance):
        return math.inf if all(map(math.isfinite, saved.values)) else 0.0
    size = max(pair.size, pair.estimated_size)
    allowed = SUMMATION if loaded.dtype == saved.dtype else SUMMATION + 3 * _ROUNDOFF[loaded.dtype]
    return 0.0 if pair.distance <= allowed * size else pair.distance / size


def _errors(saved: StateFingerprints, loaded: StateFingerprints, whole: bool) -> dict[str, dict[str, float]]:
    """Return each tensor's error, by the keys of _CONSEQUENCES. A `whole` load also brings the optimizer's state."""
    errors: dict[str, dict[str, float]] = {what: {} for what in _CONSEQUENCES}
    weights, masters = saved.get(WEIGHTS, {}), saved.get(MASTERS, {})
    for what, kind in (("weights", WEIGHTS), ("buffers", BUFFERS)):
        for name, each in saved.get(kind, {}).items():
            if name in loaded[kind]:
                sources = [each, masters[name]] if name in masters else [each]
                errors[what][name] = min(_error(source, loaded[kind][name]) for source in sources)
    for name, each in loaded[MASTERS].items():
        # Without the optimizer's state, the master weights may start from the rounded weights.
        exact = whole and name in masters
        sources = [masters[name]] if exact else [it[name] for it in (masters, weights) if name in it]
        if not exact and errors["weights"].get(name) == 0:
            sources.append(loaded[WEIGHTS][name])
        errors["master weights"][name] = min((_error(source, each) for source in sources), default=0.0)
    for key in STATE_KEYS if whole else ():
        for name, each in saved.get(key, {}).items():
            if name in loaded[MASTERS] or (name in loaded[WEIGHTS] and name not in masters):
                states = errors["optimizer states"]
                states[name] = max(states.get(name, 0.0), _error(each, loaded[key].get(name)))
    return errors


def _what_is_uncompared(saved: StateFingerprints, loaded: StateFingerprints, whole: bool) -> str | None:
    if not saved.get(WEIGHTS):
        return "the weights could not be read when they were saved"
    if missing := [name for name in saved[WEIGHTS] if name not in loaded[WEIGHTS]]:
        return f"the model has no readable counterpart for {grouped(missing)}"
    if whole and saved.get(MASTERS) and not (loaded[MASTERS] or any(saved.get(key) for key in STATE_KEYS)):
        return "the optimizer's state cannot be read"
    return None
