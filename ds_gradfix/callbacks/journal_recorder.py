"""Writes the journal of a DeepSpeed engine."""

import weakref
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ..audit import AuditRecord
from ..compat.checkpoints import save_load
from ..compat.hooks import Hooks, points
from ..compat.hooks.calls import Load, Save
from ..compat.optimizers.adapter import OptimizerAdapter
from ..journal.format import compact
from ..journal.origin import read_origins, write_origins
from ..journal.writer import Writer, describe_run
from ..plan import PatchState
from ..run_info import Run
from ..settings import Settings
from ..step import Incident, Listener, Phase, Step
from ..utils.lazy import dist
from .auditor import Audit
from .base import Callback
from .verdicts import Verdicts


class JournalRecorder(Callback):
    """Records steps, audits, warnings and resumes. It makes no collective, so any rank may save, load or step alone."""

    subject = "The journal"

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(adapter, run, settings)
        self.writer = Writer(settings)
        self._written_layers: object = None

    @staticmethod
    def is_wanted(settings: Settings) -> bool:
        return bool(settings.journal)

    def start(self) -> None:
        run, engine, decisions = self.run, self.adapter.engine, self.host.decisions
        active = [each.patch for each in decisions if each.state is PatchState.ACTIVE]
        patches = {
            "active": [each.name for each in active],
            "precautions": [each.name for each in active if each.precaution],
            "unrepaired": [each.patch.name for each in decisions if each.state is PatchState.UNSUPPORTED],
        }
        precision, ranks = run.autocast or run.precision, dist.get_world_size()
        facts = describe_run(engine.model, self.adapter.inner, precision, ranks, run.accumulation_steps)
        self.writer.start(run.release, {**facts, "stage": run.stage}, patches, engine.resolved_config())
        if Audit.is_wanted(self.settings):
            self.sibling(Audit).subscribers.append(lambda record: self.run_local(self._write_audit, record))
        # A strong reference would let the callbacks, and so the model, outlive the engine.
        own = weakref.ref(self)
        engine.warning_listeners.append(
            lambda text: (recorder := own()) and recorder.run_local(recorder._write_warning, text)
        )

    def listeners(self) -> Mapping[Phase, Listener]:
        return {
            Phase.GRADIENTS_FINAL: lambda step: self.run_local(self.writer.note_learning_rate, self.adapter.inner),
            Phase.RECORDED: lambda step: self.run_local(self._write_step, step),
        }

    def outer_hooks(self) -> Hooks:
        return [
            points.SAVE_CHECKPOINT.on(self.observing_result(self._write_origin)),
            points.LOAD_CHECKPOINT.on(self.observing_result(self._write_resume)),
        ]

    def _write_audit(self, record: AuditRecord) -> None:
        self.writer.write_texts("audit", **{**asdict(record), "error": compact(record.error)})

    def write_incident(self, incident: Incident) -> None:
        self.writer.write_texts("incident", **asdict(incident))

    def _write_warning(self, text: str) -> None:
        self.writer.write_texts("warning", step=self.adapter.steps_taken, text=text)

    def _write_step(self, step: Step) -> None:
        history = self.adapter.history
        assert history.last is not None
        self.writer.write_step(history.last, step.typical_norm, self.sibling(Verdicts).changed_by)
        if history.layer_norms is not None and history.layer_norms is not self._written_layers:
            self._written_layers = history.layer_norms
            self.writer.write_layers(step.number, history.layer_norms)

    def _write_origin(self, save: Save, result: object) -> None:
        engine = self.adapter.engine
        write_origins(save_load.folder_of_save(save, engine), [self.writer.origin(engine.steps_taken)])

    def _write_resume(self, load: Load, result: Any) -> None:
        folder = save_load.folder_of_load(load, result)
        if folder is not None and self.writer.is_on:
            # A job that loads only the weights, as a fine-tuning does, is a new job.
            origins = read_origins(folder) if load.with_optimizer and not load.module_only else []
            self.writer.write_resume(self.adapter.engine.steps_taken, next(iter(origins), None), str(result[0]))
