"""The resume link: what a load brings is what the save held."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ... import messages
from ...compat import engines
from ...compat.checkpoints import save_load
from ...compat.checkpoints.state_dicts import has_own_state_dict
from ...compat.hooks.calls import Load, Save
from ...compat.optimizers.adapter import OptimizerAdapter
from ...fingerprint.layout import Exchange
from ...fingerprint.sketch import WIDTH
from ...interrupts import reraise_if_scripts
from ...run_info import Symptom
from ...terminal import inert
from ...utils.lazy import torch
from ...utils.naming import grouped
from ...version import __version__
from .. import state_file
from ..record import AuditReport, Discrepancy
from ..state import BUFFERS, MASTERS, STATE_DICT, WEIGHTS, Print, State, left_out, take_state
from .patterns import percent
from .prediction import STATE_KEYS

LINK = "resume"
_SUMMATION = 1e-5  # other layouts add the same numbers in another order
_ROUNDOFF = {"float32": 0.0, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_CONSEQUENCES = {
    "weights": "The model is not the one that was saved.",
    "master weights": "The next step will put these masters in place of the loaded weights.",
    "optimizer moments": "The optimizer does not go on from where it was.",
    "buffers": "The model is not the one that was saved.",
}


class ClipLimits(NamedTuple):
    before_load: float
    in_saved_config: object  # None if the checkpoint does not say


class ResumeLink:
    """Only the first rank touches the file, since the others may not see its disk."""

    def __init__(self, adapter: OptimizerAdapter) -> None:
        self.adapter = adapter
        self._launch_limit = adapter.engine.configured_clip_limit  # A script may write to the config in mid-run.
        self._told_of_failed_write = False

    def forget(self, folder: Path) -> None:
        """Ahead of a save, so that an earlier file never stands beside a later checkpoint."""
        if messages.is_first_rank():
            try:
                (folder / state_file.NAME).unlink()
            except (OSError, ValueError) as error:
                reraise_if_scripts(error)

    def note_save(self, exchange: Exchange, save: Save, folder: Path, names: Mapping[Any, str]) -> None:
        saved_names = {
            param: name for param, name in names.items() if param.requires_grad or not save.leaves_out_frozen
        }
        state = take_state(exchange, self.adapter, saved_names, as_saved=True)
        releases = {"ds_gradfix": __version__, "deepspeed": engines.running_release(), "torch": str(torch.__version__)}
        try:
            if messages.is_first_rank():
                step, limit = self.adapter.engine.steps_taken, self._launch_limit
                saved = state_file.Saved(step, releases, state, left_out(self.adapter), save.settings.observe, limit)
                state_file.write(folder, saved)
        except OSError as error:
            reraise_if_scripts(error)
            if not self._told_of_failed_write:
                self._told_of_failed_write = True
                self.adapter.engine.warn(
                    f"Could not write {inert(str(folder / state_file.NAME))} ({error.strerror}). "
                    "The checkpoint does not need it, but a resume from it will not be audited."
                )

    def judge(
        self, exchange: Exchange, load: Load, folder: Path, limits: ClipLimits, names: Mapping[Any, str]
    ) -> AuditReport:
        """The first rank's report is the one that counts."""
        report, adapter = AuditReport([LINK]), self.adapter
        state = take_state(exchange, adapter, names)
        try:
            saved = state_file.read(folder) if messages.is_first_rank() else None
        except state_file.Unusable as problem:
            adapter.engine.warn(f"{problem}, so this resume is not audited. The checkpoint does not need that file.")
            report.not_judged[LINK] = str(problem)
            return report
        self._judge_clip_limit(limits, saved, report)
        if saved is None:
            report.not_judged[LINK] = f"the checkpoint has no {state_file.NAME}"
        elif load.own_loader is not None:
            report.not_judged[LINK] = "the script loads the weights with a function of its own"
        else:
            whole = save_load.is_whole(load, adapter.engine)
            is_custom = STATE_DICT in saved.left_out or has_own_state_dict(adapter)
            _compare(saved.state, state, whole, is_custom, report)
            if unseen := [kind for kind in saved.left_out if (whole or kind == WEIGHTS) and kind != STATE_DICT]:
                report.not_judged.setdefault(LINK, f"not all of this has a fingerprint: {', '.join(unseen)}")
            if any(each.symptom is Symptom.RESUME for each in report.faults):
                self._add_provenance(report, saved, folder)
        return report

    def _judge_clip_limit(self, limits: ClipLimits, saved: state_file.Saved | None, report: AuditReport) -> None:
        """Under the same config, the saved limit is one that the script has set in mid-run."""
        now, configured = self.adapter.clip_limit, self._launch_limit
        earlier = (
            limits.in_saved_config
            if saved is None or saved.configured_clip_limit is None
            else saved.configured_clip_limit
        )
        if now not in (limits.before_load, configured) and earlier not in (None, configured):
            headline = f"the load has changed the clip limit from {limits.before_load:g} to {now:g}."
            report.faults.append(
                Discrepancy(LINK, Symptom.CLIP_LIMIT, [], headline, "The checkpoint overrules the config.")
            )

    def _add_provenance(self, report: AuditReport, saved: state_file.Saved, folder: Path) -> None:
        origin = (
            f" {inert(str(state_file.path_for(folder)))} was written at step {saved.step}, with DeepSpeed "
            f"{saved.releases.get('deepspeed')}. If the checkpoint was rewritten since, on purpose, delete that file."
        )
        report.faults[-1] = report.faults[-1]._replace(explanation=report.faults[-1].explanation + origin)


def _error(saved: Print, loaded: Print | None) -> float:
    """Relative; 0 within rounding. What is missing counts as zeros."""
    values = loaded.values if loaded else [0.0] * (WIDTH + 1)
    size = math.sqrt(max(saved.values[WIDTH], values[WIDTH])) or math.hypot(*saved.values[:WIDTH])
    distance = math.dist(saved.values[:WIDTH], values[:WIDTH])
    rounded = loaded is not None and loaded.dtype != saved.dtype
    allowed = _SUMMATION + (3 * _ROUNDOFF[loaded.dtype] if loaded and rounded else 0)
    # Squares underflow in fp32 long before the values do.
    size = max(size, math.hypot(*saved.values[:WIDTH]), math.hypot(*values[:WIDTH]))
    return 0.0 if distance <= allowed * size else distance / size


def _compare(saved: State, loaded: State, whole: bool, is_custom: bool, report: AuditReport) -> None:
    errors: dict[str, dict[str, float]] = {what: {} for what in _CONSEQUENCES}
    weights, masters = saved.get(WEIGHTS, {}), saved.get(MASTERS, {})
    for what, kind in (("weights", WEIGHTS), ("buffers", BUFFERS)):
        for name, each in saved.get(kind, {}).items():
            if name in loaded[kind]:
                sources = [each, *([masters[name]] if name in masters else [])]
                errors[what][name] = min(_error(source, loaded[kind][name]) for source in sources)
    for name, each in loaded[MASTERS].items():
        # Without the optimizer's state, the masters may start from the rounded weights.
        exact = whole and name in masters
        sources = [masters[name]] if exact else [it[name] for it in (masters, weights) if name in it]
        if not exact and not errors["weights"].get(name, 1):
            sources.append(loaded[WEIGHTS][name])
        errors["master weights"][name] = min((_error(source, each) for source in sources), default=0.0)
    for key in STATE_KEYS if whole else ():
        for name, each in saved.get(key, {}).items():
            if name in loaded[MASTERS] or (name in loaded[WEIGHTS] and name not in masters):
                moments = errors["optimizer moments"]
                moments[name] = max(moments.get(name, 0.0), _error(each, loaded[key].get(name)))

    for what, by_name in errors.items():
        if off := {name: error for name, error in by_name.items() if error}:
            names = list(dict.fromkeys(name.partition("@")[0] for name in off))
            if is_custom:
                report.not_judged[LINK] = f"the script has its own way to save or load the {what}: {grouped(names)}"
                continue
            worst = max(off.values())
            extent = f", by up to {percent(worst)}" if math.isfinite(worst) else ""
            headline = f"the loaded {what} differ from the saved ones{extent}: {grouped(names)}."
            report.faults.append(Discrepancy(LINK, Symptom.RESUME, names, headline, _CONSEQUENCES[what]))
    if missing := [name for name in weights if name not in loaded[WEIGHTS]]:
        report.not_judged[LINK] = f"the model has no readable counterpart for {grouped(missing)}"
    elif not weights:
        report.not_judged[LINK] = "the weights could not be read when they were saved"
    elif whole and not (loaded[MASTERS] or any(saved.get(key) for key in STATE_KEYS)) and masters:
        report.not_judged[LINK] = "the optimizer's state cannot be read"
