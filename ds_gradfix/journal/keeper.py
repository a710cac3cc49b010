"""Keeps the journal of a DeepSpeed engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from ..audit import AuditRecord
from ..audit.schedule import Schedule
from ..compat import parallel, seams
from ..compat.adapter import OptimizerAdapter
from ..compat.call import HookContext
from ..compat.calls import Forward, InnerStep, Load
from ..compat.lazy import dist, torch
from ..compat.seams import Hooks
from ..diagnose.watcher import Watcher
from ..facts import Run
from ..layers.spikes import is_spike
from ..layers.survey import FINGERPRINTS, Survey, join, stepped_slices
from ..plan import Decision, State
from ..settings import Settings
from ..step import Listener, Phase, Step
from . import data
from .describing import describe_run
from .format import compact
from .writer import Writer


class Keeper(Watcher):
    subject = "The journal's fingerprinting"

    def __init__(
        self,
        adapter: OptimizerAdapter,
        run: Run,
        settings: Settings,
        decisions: Sequence[Decision],
        contexts: Mapping[str, HookContext],
    ) -> None:
        super().__init__(adapter, run, settings)
        self._decisions, self._contexts = decisions, contexts
        self._writer, self._schedule = Writer(settings.journal or ""), Schedule(settings.audit_every)
        self._survey, self._data = Survey(FINGERPRINTS), data.DataPrint()
        self._times_acted: dict[str, int] = {}
        self._rate: float | None = None
        self._logged_layers: object = None

    def start(self) -> None:
        run, engine, writer = self.run, self.adapter.engine, self._writer
        active = [each.patch for each in self._decisions if each.state is State.ACTIVE]
        patches = {
            "active": [each.name for each in active],
            "precautions": [each.name for each in active if each.precaution],
            "unrepaired": [each.patch.name for each in self._decisions if each.state is State.UNSUPPORTED],
        }
        facts = describe_run(engine.model, run.autocast or run.precision, dist.get_world_size(), run.accumulation_steps)
        facts.update(stage=run.stage, optimizer=type(self.adapter.inner).__name__)
        writer.start(self.settings, run.release, run=facts, patches=patches, config=engine.resolved_config())
        # Not a method: the watcher holds the model, which would then outlive its engine.
        engine.warning_listeners.append(lambda text: writer.write("warning", step=engine.steps_taken, text=text))

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.GRADIENTS_FINAL: self._before_step, Phase.RECORDED: self._after_step}

    def outer_hooks(self) -> Hooks:
        return [seams.FORWARD.on(self.observing(self._see_inputs)), seams.LOAD_CHECKPOINT.on(self._around_load)]

    def inner_hooks(self) -> Hooks:
        return [seams.INNER_STEP.on(self.observing(self._before_update, self._after_update))]

    def detach(self) -> None:
        self._survey, self._data = Survey(FINGERPRINTS), data.DataPrint()

    def note_audit(self, record: AuditRecord) -> None:
        self._writer.write("audit", **{**asdict(record), "error": compact(record.error)})

    def _see_inputs(self, forward: Forward) -> None:
        if self._schedule.is_due and self.adapter.engine.model.training and torch.is_grad_enabled():
            self._data.see(forward.inputs)

    def _before_step(self, step: Step) -> None:
        self._survey = Survey(FINGERPRINTS)
        self._rate = max((float(group.get("lr") or 0) for group in self.adapter.inner.param_groups), default=None)

    def _before_update(self, call: InnerStep) -> None:
        if self._schedule.is_due:
            pieces = stepped_slices(self.adapter)
            if call.gradient_factor is not None:
                self._survey.take("gradient", self.adapter.received_gradients(), call.gradient_factor)
            self._survey.take_weights(pieces)
            self._survey.before_update(pieces)

    def _after_update(self, call: InnerStep) -> None:
        self._survey.after_update()

    def _after_step(self, step: Step) -> None:
        history = self.adapter.history
        assert history.last is not None
        counts = {name: context.times_acted for name, context in self._contexts.items()}
        changed_by = [name for name, count in counts.items() if count > self._times_acted.get(name, 0)]
        self._times_acted = counts
        self._writer.write_step(history.last, self._rate, step.times_typical * is_spike(step), changed_by)
        if history.layer_norms is not None and history.layer_norms is not self._logged_layers:
            self._logged_layers = history.layer_norms
            norms = {name: list(map(compact, each)) for name, each in history.layer_norms.items()}
            self._writer.write("layers", step=step.number, norms=norms)
        if self._schedule.is_due and not step.skipped:
            self.meet(lambda: self._write_fingerprints(step))
        self._schedule.note_step(step.number, step.skipped)
        self.detach()

    def _write_fingerprints(self, step: Step) -> None:
        rows = join(self.exchange, self.adapter, self.names(), self._survey, self.adapter.partitioned)
        inputs = self.exchange(parallel.reduce_over_replicas, self._data.table(), "SUM")
        self._writer.write_fingerprints(step.number, data.finished(inputs), rows)

    def _around_load(self, load: Load, adapter: OptimizerAdapter) -> object:
        result = load.proceed()
        self._schedule.note_load()
        if load.found_checkpoint(result):
            self._writer.write("resume", step=adapter.engine.steps_taken, path=str(result[0]))
        return result
