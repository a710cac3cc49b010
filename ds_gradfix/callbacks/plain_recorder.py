"""Writes the journal of a run without DeepSpeed, in which every rank holds the whole model and its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..audit.schedule import Schedule
from ..compat.optimizers.adapter import MasterSlice
from ..fingerprint.parameter_stats import FINGERPRINTS, KINDS, SQUARES, ParameterStats, Rows, plain_name
from ..fingerprint.sketch import can_read
from ..journal.format import Record
from ..journal.origin import Origin
from ..journal.writer import Writer
from ..settings import Settings
from ..step import Gradient, StepRecord
from ..step.recent import RecentNorms
from ..step.step import CLIP_EPSILON
from ..utils.lazy import torch
from ..utils.tensors import as_floats
from ..utils.types import Module, Optimizer, Tensor
from .base import Observer
from .journal_fingerprints import fingerprint_before_update
from .journal_recorder import JournalRecorder
from .plain_inputs import PlainInputs


class Clipping(NamedTuple):
    params: Sequence[Tensor]
    norm: Tensor | None  # This is the 2-norm before clipping, or None if the call has not returned that.
    limit: float


@dataclass
class _PlainStep:
    """What has been seen of the step under way."""

    clipping: Clipping | None = None
    norms: tuple[float | None, float | None] = (None, None)  # They are those before and after clipping.
    found_inf: bool = False
    stats: ParameterStats | None = None


class PlainRecorder(Observer):
    """Works out for one model what an adapter would know, and hands that to the journal's writer.

    It must hold no reference to the model, which is the weak key under which it is kept.
    """

    subject = JournalRecorder.subject

    def __init__(self, settings: Settings) -> None:
        self._settings, self._step = settings, _PlainStep()
        self._inputs: PlainInputs | None = None
        self._reset(is_started=False)

    def _reset(self, is_started: bool) -> None:
        self.is_started, self.steps_taken, self.writer = is_started, 0, Writer(self._settings)
        self._schedule, self._recent = Schedule(self._settings.audit_every), RecentNorms()

    def detach(self) -> None:
        self._step = _PlainStep()

    def before_prepare(self, ranks: int) -> None:
        if self._inputs is not None:  # The model is being prepared again.
            self._inputs.remove_hook()
        self._inputs = PlainInputs(ranks, self._settings.audit_every, self.run_local)

    def after_prepare(self, prepared: Module) -> None:
        assert self._inputs is not None
        self._inputs.watch(getattr(prepared, "_orig_mod", prepared))  # torch.compile wraps it under that name.

    def start(self, run: Record, optimizer: Optimizer) -> None:
        """Call it at a training's first step, so that a model that is only evaluated gets no journal."""
        self._reset(is_started=True)
        self.writer.start(None, run, {}, optimizer.defaults)

    def go_on_from(self, steps_taken: int, origin: Origin | None) -> None:
        if steps_taken != self.steps_taken:
            self.steps_taken, self._recent = steps_taken, RecentNorms()
            self.writer.write_resume(steps_taken, origin)

    def note_loss(self, loss: Tensor) -> None:
        if self._inputs is not None:
            self._inputs.see_loss(loss)

    def note_clipping(self, clipping: Clipping) -> None:
        """A second call in a step no longer returns the norm before clipping."""
        self._step.clipping = clipping if self._step.clipping is None else clipping._replace(norm=None)

    def before_update(self, model: Module, optimizer: Optimizer, has_closure: bool) -> None:
        """Call it inside the optimizer's step, where a GradScaler has already unscaled."""
        if not self.writer.is_on:
            return
        self.writer.note_learning_rate(optimizer)
        step, params = self._step, [param for group in optimizer.param_groups for param in group["params"]]
        step.found_inf = bool(getattr(optimizer, "found_inf", False))
        if has_closure:  # The gradient does not exist yet.
            return
        gradients = [Gradient(param, param.grad) for param in params if param.grad is not None]
        scale = float(getattr(optimizer, "grad_scale", None) or 1)  # A fused kernel unscales by itself.
        step.norms = _norms(gradients, scale, step.clipping)
        if self._schedule.is_due:
            step.stats = ParameterStats(FINGERPRINTS)
            self.writer.note_groups(optimizer, (group["params"] for group in optimizer.param_groups), model)
            slices = [MasterSlice(param, 0, param, 0, param.numel(), 0) for param in params if param.requires_grad]
            fingerprint_before_update(step.stats, gradients, 1 / scale, slices)

    def after_step(self, model: Module, was_skipped: bool, device: torch.device) -> None:
        self.steps_taken += 1
        inputs = None
        try:  # This runs even when the journal is off, because the other ranks wait in its collective.
            if self._inputs is not None:
                inputs = self._inputs.end_step(self.steps_taken, device)
        except Exception as error:
            self.turn_off(error)
        if self.writer.is_on:
            self.run_local(self._write_step, model, was_skipped or self._step.found_inf, inputs)
        self.detach()
        self._schedule.note_step(self.steps_taken, False)

    def _write_step(self, model: Module, skipped: bool, inputs: dict[str, list[float]] | None) -> None:
        step, number = self._step, self.steps_taken
        before, after = (math.inf, math.inf) if skipped else step.norms
        limit = float(step.clipping.limit) if step.clipping else 0.0
        limit = limit if math.isfinite(limit) else 0.0  # Trainer passes inf just to read the norm.
        record = StepRecord(number, before, after, limit, skipped, 1.0, "overflow" if skipped else None)
        self.writer.write_step(record, self._recent.typical)
        if before is not None and math.isfinite(before):
            self._recent.add(before, limit, skipped=False)
        if step.stats is not None and not skipped:
            step.stats.after_update()
            self.writer.write_fingerprints(number, inputs or {}, _rows_of(step.stats, model))


def _rows_of(stats: ParameterStats, model: Module) -> Rows:
    taken = {
        kind: {param: row for params, rows in stats.readings(kind) for param, row in zip(params, rows.tolist())}
        for kind in KINDS
    }
    return {
        plain_name(name): {kind: taken[kind].get(param, [0.0] * FINGERPRINTS.width) for kind in KINDS}
        for name, param in model.named_parameters()
        if param in taken["weight"]
    }


def _norms(gradients: list[Gradient], scale: float, clipping: Clipping | None) -> tuple[float | None, float | None]:
    """The norm that a clipping has returned counts only if it is that of the whole gradient."""
    if clipping is None:
        norm = _measure_norm(gradients, scale)
        return norm, norm
    clipped = {param for param in clipping.params if param.grad is not None}
    if clipping.norm is None or clipped != {each.param for each in gradients}:
        return None, _measure_norm(gradients, scale)
    norm = float(clipping.norm)
    return norm, norm * min(1.0, float(clipping.limit) / (norm + CLIP_EPSILON))


def _measure_norm(gradients: list[Gradient], scale: float) -> float | None:
    dense = [values.coalesce().values() if values.is_sparse else values for _, values, _ in gradients]
    if not all(map(can_read, dense)):
        return None
    return math.sqrt(sum(as_floats([SQUARES.of(each, 0)[0] for each in dense if each.numel()]))) / scale
