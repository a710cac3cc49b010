"""Adds the fingerprints of a DeepSpeed engine's audited steps to its journal."""

from __future__ import annotations

from collections.abc import Mapping

from ..audit.schedule import Schedule
from ..compat import parallel
from ..compat.hooks import points
from ..compat.hooks.calls import Forward, InnerStep, Load
from ..compat.hooks.points import Hooks
from ..compat.optimizers.adapter import OptimizerAdapter
from ..fingerprint.parameter_stats import FINGERPRINTS, ParameterStats, join, stepped_slices
from ..journal import data
from ..journal.writer import Writer
from ..run_info import Run
from ..settings import Settings
from ..step import Listener, Phase, Step
from ..utils.lazy import torch
from .base import Callback


class JournalFingerprints(Callback):
    """It is apart from the keeper, so that the steps are still recorded if it fails."""

    subject = "The journal's fingerprinting"

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings, writer: Writer) -> None:
        super().__init__(adapter, run, settings)
        self._writer, self._schedule = writer, Schedule(settings.audit_every)
        self._stats, self._data = ParameterStats(FINGERPRINTS), data.DataPrint()

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.GRADIENTS_FINAL: self._before_step, Phase.RECORDED: self._after_step}

    def outer_hooks(self) -> Hooks:
        return [points.FORWARD.on(self.observing(self._see_inputs)), points.LOAD_CHECKPOINT.on(self._around_load)]

    def inner_hooks(self) -> Hooks:
        return [points.INNER_STEP.on(self.observing(self._before_update, self._after_update))]

    def detach(self) -> None:
        self._stats, self._data = ParameterStats(FINGERPRINTS), data.DataPrint()

    def _see_inputs(self, forward: Forward) -> None:
        if self._schedule.is_due and self.adapter.engine.model.training and torch.is_grad_enabled():
            self._data.see(forward.inputs)

    def _before_step(self, step: Step) -> None:
        self._stats = ParameterStats(FINGERPRINTS)

    def _before_update(self, call: InnerStep) -> None:
        if self._schedule.is_due and self.adapter.step.shared_number:
            pieces = stepped_slices(self.adapter)
            if call.gradient_factor is not None:
                self._stats.take("gradient", self.adapter.received_gradients(), call.gradient_factor)
            self._stats.take_weights(pieces)
            self._stats.before_update(pieces)

    def _after_update(self, call: InnerStep) -> None:
        self._stats.after_update()

    def _after_step(self, step: Step) -> None:
        if step.shared_number:
            if self._schedule.is_due and not step.skipped:
                self.run_collective(lambda: self._write_fingerprints(step))
            self._schedule.note_step(step.shared_number, step.skipped)
        self.detach()

    def _write_fingerprints(self, step: Step) -> None:
        rows = join(self.exchange, self.adapter, self.names(), self._stats, self.adapter.partitioned)
        inputs = self.exchange(parallel.reduce_over_replicas, self._data.table(), "SUM")
        self._writer.write_fingerprints(step.number, data.finished(inputs), rows)

    def _around_load(self, load: Load, adapter: OptimizerAdapter) -> object:
        result = load.proceed()
        if adapter.ranks_are_together:
            self._schedule.note_load()
        return result
