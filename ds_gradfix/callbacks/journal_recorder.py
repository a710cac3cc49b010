"""Keeps the journal of a DeepSpeed engine. It makes no collective, so any rank may save, load or step alone."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ..audit import AuditRecord
from ..compat.checkpoints import save_load
from ..compat.hooks import points
from ..compat.hooks.call import HookContext
from ..compat.hooks.calls import Load, Save
from ..compat.hooks.points import Hooks
from ..compat.optimizers.adapter import OptimizerAdapter
from ..journal.describing import describe_run, largest_rate
from ..journal.format import compact
from ..journal.origin import read_origins, write_origins
from ..journal.writer import Writer
from ..plan import Decision, PatchState
from ..run_info import Run
from ..settings import Settings
from ..step import Listener, Phase, Step
from ..utils.lazy import dist
from .base import Callback
from .spikes import is_spike


class JournalRecorder(Callback):
    subject = "The journal"

    def __init__(
        self,
        adapter: OptimizerAdapter,
        run: Run,
        settings: Settings,
        decisions: Sequence[Decision],
        contexts: Mapping[str, HookContext],
    ) -> None:
        super().__init__(adapter, run, settings)
        self.writer = Writer(settings)
        self._decisions, self._contexts = decisions, contexts
        self._times_acted: dict[str, int] = {}
        self._rate: float | None = None
        self._logged_layers: object = None

    def start(self) -> None:
        run, engine = self.run, self.adapter.engine
        active = [each.patch for each in self._decisions if each.state is PatchState.ACTIVE]
        patches = {
            "active": [each.name for each in active],
            "precautions": [each.name for each in active if each.precaution],
            "unrepaired": [each.patch.name for each in self._decisions if each.state is PatchState.UNSUPPORTED],
        }
        facts = describe_run(engine.model, run.autocast or run.precision, dist.get_world_size(), run.accumulation_steps)
        facts.update(stage=run.stage, optimizer=type(self.adapter.inner).__name__)
        self.writer.start(run.release, facts, patches, engine.resolved_config())
        # A weak reference, since the watcher holds the model, which would then outlive its engine.
        own = weakref.ref(self)
        engine.warning_listeners.append(
            lambda text: (recorder := own()) and recorder.run_local(recorder._write_warning, text)
        )

    def listeners(self) -> Mapping[Phase, Listener]:
        return {
            Phase.GRADIENTS_FINAL: lambda step: self.run_local(self._note_rate),
            Phase.RECORDED: lambda step: self.run_local(self._write_step, step),
        }

    def outer_hooks(self) -> Hooks:
        return [points.SAVE_CHECKPOINT.on(self._around_save), points.LOAD_CHECKPOINT.on(self._around_load)]

    def note_audit(self, record: AuditRecord) -> None:
        self.run_local(self._write_audit, record)

    def _write_audit(self, record: AuditRecord) -> None:
        self.writer.write_texts("audit", **{**asdict(record), "error": compact(record.error)})

    def _write_warning(self, text: str) -> None:
        self.writer.write_texts("warning", step=self.adapter.engine.steps_taken, text=text)

    def _note_rate(self) -> None:
        self._rate = largest_rate(self.adapter.inner.param_groups)

    def _write_step(self, step: Step) -> None:
        history = self.adapter.history
        assert history.last is not None
        counts = {name: context.times_acted for name, context in self._contexts.items()}
        changed_by = [name for name, count in counts.items() if count > self._times_acted.get(name, 0)]
        self._times_acted = counts
        self.writer.write_step(history.last, self._rate, step.times_typical if is_spike(step) else 0.0, changed_by)
        if history.layer_norms is not None and history.layer_norms is not self._logged_layers:
            self._logged_layers = history.layer_norms
            self.writer.write_layers(step.number, history.layer_norms)

    def _around_save(self, save: Save, adapter: OptimizerAdapter) -> object:
        result = save.proceed()
        self.run_local(self._write_origin, save)
        return result

    def _write_origin(self, save: Save) -> None:
        engine = self.adapter.engine
        write_origins(save_load.folder_of_save(save, engine), [self.writer.origin(engine.steps_taken)])

    def _around_load(self, load: Load, adapter: OptimizerAdapter) -> object:
        result = load.proceed()
        self.run_local(self._write_resume, load, result)
        return result

    def _write_resume(self, load: Load, result: Any) -> None:
        folder = save_load.folder_of_load(load, result)
        if folder is not None and self.writer.is_on:
            # A job that takes only the weights, as a fine-tuning does, is a new one.
            origins = read_origins(folder) if load.with_optimizer and not load.module_only else []
            self.writer.write_resume(self.adapter.engine.steps_taken, next(iter(origins), None), str(result[0]))
