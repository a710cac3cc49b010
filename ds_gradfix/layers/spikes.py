"""Explains a spike of the gradient norm, which clipping would hide, and carries the recent norms across a resume."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import messages
from ..compat import checkpoints, parallel, seams
from ..compat.adapter import OptimizerAdapter
from ..compat.calls import Load, Save
from ..compat.seams import Hooks
from ..diagnose.losses import Losses, name_outstanding_loss
from ..diagnose.watcher import Watcher
from ..facts import Run
from ..settings import Settings
from ..step import Listener, Phase, Step
from ..step.recent import FEWEST, RecentNorms, is_extreme
from .survey import SQUARES, Survey, join, norms_by_name

FILE, VERSION = "ds_gradfix_norms.json", 1
_CARRIERS, _CARRIED = 3, 0.9  # at most so many parameters are named, until they hold this share of the squared norm


def is_spike(step: Step) -> bool:
    norm = step.norms()[0] or 0.0
    return step.skip_reason == "spike" or (
        not step.norm_is_bad and is_extreme(norm, step.typical_norm, step.clip_limit)
    )


class Spikes(Watcher):
    subject = "The explanation of spikes"

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(adapter, run, settings)
        self._losses, self._survey = Losses(), Survey(SQUARES)
        self._count, self._to_explain, self._told_of_no_skips = 0, False, False

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.VERDICT: self._after_verdict, Phase.RECORDED: self._after_step}

    def outer_hooks(self) -> Hooks:
        hooks = [seams.BACKWARD.on(self.observing(self._losses.keep)), seams.LOAD_CHECKPOINT.on(self._around_load)]
        return [*hooks, seams.SAVE_CHECKPOINT.on(self._around_save)] if self.settings.skip_spikes else hooks

    def _after_verdict(self, step: Step) -> None:
        self._count += (found := is_spike(step))
        self._to_explain = found and self._count & (self._count - 1) == 0  # the 1st, 2nd, 4th, 8th, ...
        if self._to_explain and step.norm_is_shared:
            self._survey = Survey(SQUARES)
            self.attempt(lambda: self._survey.take("gradient", step.gradients(), 1 / step.loss_scale))

    def _after_step(self, step: Step) -> None:
        if self._to_explain:
            # Ranks whose norms may differ cannot count on meeting here.
            details = self.meet(self._explain) if step.norm_is_shared else None
            self.warn("\n  ".join(filter(None, [self._headline(step), *(details or ()), self._outcome(step)])))
        self._losses.clear()
        can_skip = step.norm_is_shared and self.adapter.has_rules and step.scaled_norm is not None
        if self.settings.skip_spikes and not (can_skip or self.settings.observe or self._told_of_no_skips):
            self._told_of_no_skips = True
            self.warn("skip_spikes is off: it needs nonfinite-skip, and a norm that is the same on all ranks.")

    def _headline(self, step: Step) -> str:
        count = f" ({self._count} so far)" if self._count > 1 else ""
        return (
            f"Spike in step {step.number}{count}: the gradient norm is {step.norms()[0]:.4g}, "
            f"{step.times_typical:,.0f} times the recent {step.typical_norm:.3g}."
        )

    def _outcome(self, step: Step) -> str:
        if step.skipped:
            return "The step was skipped on all ranks."
        applied = f"clipped to {step.clip_limit:g} and applied" if step.clip_limit else "applied in full"
        return f"It was {applied}." + ("" if self.settings.skip_spikes else " To skip such steps, set skip_spikes.")

    def _explain(self) -> list[str]:
        adapter = self.adapter
        rows = join(self.exchange, adapter, self.names(), self._survey, adapter.shards_gradients)
        losses = dict(self.exchange(parallel.gather_everywhere, (parallel.own_rank(), self._losses.read())))
        return [name_outstanding_loss(losses), _name_carriers(norms_by_name(rows, "gradient"))]

    def _around_save(self, save: Save, adapter: OptimizerAdapter) -> object:
        path = checkpoints.folder_of_save(save, adapter.engine) / FILE
        result = save.proceed()
        try:
            if messages.is_first_rank():
                path.write_text(json.dumps({"version": VERSION, **adapter.history.recent.to_dict()}), encoding="utf-8")
        except OSError as error:
            self.warn(f"Could not write {path} ({error.strerror}). The checkpoint does not need it.")
        return result

    def _around_load(self, load: Load, adapter: OptimizerAdapter) -> object:
        """The norms from before a load say nothing of the steps after it."""
        result = load.proceed()
        folder, saved = checkpoints.folder_of_load(load, result), None
        if self.settings.skip_spikes:
            own = self._read(folder / FILE) if folder and not load.module_only and messages.is_first_rank() else None
            saved = parallel.from_first_rank(adapter.engine, own)
        adapter.history.recent = RecentNorms(**saved or {})
        return result

    def _read(self, path: Path) -> dict[str, Any] | None:
        try:
            content = json.loads(path.read_bytes())
            saved = RecentNorms(content["norms"], content["spikes"]).to_dict()
            if content["version"] != VERSION or not all(0 < norm < math.inf for norm in saved["norms"]):
                raise ValueError(f"it is not version {VERSION} of the format")
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError) as error:
            self.warn(f"Could not read {path} ({error}), so no spike is skipped in the next {FEWEST} steps.")
            return None
        return saved


def _name_carriers(norms: Mapping[str, float]) -> str:
    total, named, carried = sum(norm**2 for norm in norms.values()), [], 0.0
    for name in sorted(norms, key=norms.__getitem__, reverse=True)[: _CARRIERS * (0 < total < math.inf)]:
        if carried < _CARRIED:
            carried += (share := norms[name] ** 2 / total)
            named.append(f"{name} ({share:.0%})")
    return f"Its largest parts are in {', '.join(named)}." if named else ""
