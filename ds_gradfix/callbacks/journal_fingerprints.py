"""Adds the fingerprints of a DeepSpeed engine's audited steps to its journal."""

from collections.abc import Iterable, Mapping

from ..audit.schedule import Schedule
from ..compat import parallel
from ..compat.hooks import Hooks, points
from ..compat.hooks.calls import Forward, InnerStep, Load
from ..compat.optimizers.adapter import MasterSlice, OptimizerAdapter
from ..fingerprint.parameter_stats import FINGERPRINTS, ParameterStats, join, stepped_slices
from ..journal import data
from ..run_info import Run
from ..settings import Settings
from ..step import Gradient, Listener, Phase, Step
from ..utils.lazy import torch
from .base import Callback
from .journal_recorder import JournalRecorder
from .losses import StepLosses


def fingerprint_before_update(
    stats: ParameterStats, gradients: Iterable[Gradient], factor: float, slices: list[MasterSlice]
) -> None:
    """`factor` turns the gradients into those that the optimizer applies."""
    stats.take("gradient", gradients, factor)
    stats.take_weights(slices)
    stats.before_update(slices)


class JournalFingerprints(Callback):
    """This is apart from JournalRecorder, so that the steps are still recorded if it fails."""

    subject = "The journal's fingerprinting"

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(adapter, run, settings)
        self._schedule = Schedule(settings.audit_every)
        self._stats, self._inputs = ParameterStats(FINGERPRINTS), data.InputFingerprint()

    @staticmethod
    def is_wanted(settings: Settings) -> bool:
        return bool(settings.journal and settings.audit_every)

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.GRADIENTS_FINAL: self._before_step, Phase.RECORDED: self._after_step}

    def outer_hooks(self) -> Hooks:
        return [points.FORWARD.on(self.observing(self._see_inputs)), points.LOAD_CHECKPOINT.on(self._around_load)]

    def inner_hooks(self) -> Hooks:
        return [points.INNER_STEP.on(self.observing(self._before_update, self._after_update))]

    def detach(self) -> None:
        self._stats, self._inputs = ParameterStats(FINGERPRINTS), data.InputFingerprint()

    def _see_inputs(self, forward: Forward) -> None:
        if self._schedule.is_due and self.adapter.engine.model.training and torch.is_grad_enabled():
            self._inputs.see(forward.inputs)

    def _before_step(self, step: Step) -> None:
        self._stats = ParameterStats(FINGERPRINTS)
        if self._schedule.is_due:
            self.run_local(self._note_groups)

    def _note_groups(self) -> None:
        adapter, writer = self.adapter, self.sibling(JournalRecorder).writer
        if writer.is_on:
            writer.note_groups(adapter.inner, adapter.parameters_by_group(), adapter.engine.model)

    def _before_update(self, call: InnerStep) -> None:
        if self._schedule.is_due and self.adapter.step.shared_number:
            factor = call.gradient_factor
            gradients = [] if factor is None else self.adapter.received_gradients()
            fingerprint_before_update(self._stats, gradients, factor or 0.0, stepped_slices(self.adapter))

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
        if not (losses := self.sibling(StepLosses)).is_off:
            self._inputs.losses += losses.read()
        inputs = self.exchange(parallel.reduce_over_replicas, self._inputs.table(), "SUM")
        self.sibling(JournalRecorder).writer.write_fingerprints(step.number, data.finished(inputs), rows)

    def _around_load(self, load: Load, adapter: OptimizerAdapter) -> object:
        result = load.proceed()
        if adapter.ranks_are_together:
            self._schedule.add_next_step()
        return result
