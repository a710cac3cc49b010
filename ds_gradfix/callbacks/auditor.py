"""Decides which steps are audited, leads DeepSpeed's calls to them, and speaks up."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import messages
from ..audit import wording
from ..audit.audited_step import AuditedStep
from ..audit.capture.window import Doubt
from ..audit.checks import copies, gradient, learning_rate, norm, resume, update, weights
from ..audit.checks.framework import FrameworkLink
from ..audit.checks.replicas import Replicas
from ..audit.checks.resume import ResumeLink
from ..audit.record import AuditRecord, AuditReport, Discrepancy
from ..audit.schedule import FIRST_STEPS, Schedule
from ..compat import parallel
from ..compat.checkpoints import save_load
from ..compat.hooks import points
from ..compat.hooks.call import Call
from ..compat.hooks.calls import Backward, InnerStep, Load, OutputGradient, Save, SetGradient
from ..compat.hooks.points import Hooks
from ..compat.optimizers import hyperparameters
from ..compat.optimizers.adapter import OptimizerAdapter
from ..errors import GradfixError
from ..run_info import Feature, Run, Symptom
from ..settings import Settings
from ..step import Listener, Phase, Step
from ..utils.lazy import torch
from .base import Callback

Verdict = tuple[AuditRecord, list[Symptom]]  # with the symptom of each finding


class Audit(Callback):
    subject = "The audit"

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(adapter, run, settings)
        self.last: AuditRecord | None = None
        self.subscribers: list[Callable[[AuditRecord], object]] = []
        self._schedule = Schedule(settings.audit_every)
        self._audited: AuditedStep | None = None
        self._replicas, self._resume = Replicas(adapter), ResumeLink(adapter)
        self._framework = FrameworkLink(adapter)
        self._carried: list[AuditReport] = []  # from the build or a load, into the next step's record
        self._first_records: list[AuditRecord] = []
        self._mid_step = False  # a backward has run since the last step
        self._paused = False  # The latest step was taken apart from the other replicas.
        self._known: dict[int, str] = {}  # The parameters at the build, by id. One rank alone may add others.
        self._reported: set[tuple[str, Symptom]] = set()

    @staticmethod
    def is_wanted(settings: Settings) -> bool:
        return settings.audit_every > 0

    def start(self) -> None:
        if not self.settings.audit_every:
            return
        self._known = {id(param): name for param, name in self.names().items()}
        if hyperparameters.was_stepped_by_build(self.adapter):
            headline = "deepspeed.initialize() has taken an optimizer step."
            explanation = "It has decayed the weights, or put the optimizer's count of steps one ahead."
            self._carried = [
                AuditReport(faults=[Discrepancy(update.LINK, Symptom.EARLY_STEP, [], headline, explanation)])
            ]
        self._audited = AuditedStep(self.adapter, self.names(), self.run_local, first=True)

    def detach(self) -> None:
        if self._audited is not None:
            self._audited.window.remove_taps()
        self._audited = None

    def listeners(self) -> Mapping[Phase, Listener]:
        listeners = {Phase.GRADIENTS_FINAL: self._before_update, Phase.RECORDED: self._after_step}
        return listeners if self.settings.audit_every else {}

    def _before_update(self, step: Step) -> None:
        """A patch has by now carried any edit of the weights over to the masters."""
        if self._audited is not None and self._audited.has_begun:
            self.run_local(self._audited.weights.see_step_begin)

    def outer_hooks(self) -> Hooks:
        hooks = [
            points.BACKWARD.on(self._around_backward),
            points.BACKWARD_EPILOGUE.on(self._around_end_of_backward),
            points.REDUCE.on(self._around_end_of_backward),
            points.SET_GRADIENT.on(self.observing(self._see_set_gradient)),
            points.MODEL_STEP.on(self._around_step),
            points.SAVE_CHECKPOINT.on(self._around_save),
            points.LOAD_CHECKPOINT.on(self._around_load),
            points.MICRO_BATCH.on(self._before_micro_batch),
            points.LOOP_END.on(self._after_loop),
        ]
        if self._audited is not None:
            hooks += [
                points.OUTPUT_GRADIENT.on(self._around_output_gradient),
                points.ZERO_GRAD.on(self._around_zero_grad),
                points.TORCH_ZERO_GRAD.on(self._around_zero_grad),
            ]
        return hooks if self.settings.audit_every else ()

    def inner_hooks(self) -> Hooks:
        hooks = [
            points.REDUCE_BUCKET.on(self.observing(self._replicas.note_bucket)),
            points.PARTITION_GRADS.on(self.observing(self._replicas.note_partitions)),
        ]
        if self._audited is not None:
            hooks.append(points.INNER_STEP.on(self._around_inner_step))
        return hooks if self.settings.audit_every else ()

    def _before_micro_batch(self, call: Call, adapter: OptimizerAdapter) -> object:
        self._speak_at_once(self.run_local(self._framework.judge_micro_batch, True))
        return call.proceed()

    def _after_loop(self, call: Call, adapter: OptimizerAdapter) -> object:
        self._speak_at_once(self.run_local(self._framework.judge_micro_batch, False))
        return call.proceed()

    def _judge_stray_rate(self) -> Discrepancy | None:
        if not learning_rate.is_cut_off(self.adapter) or (learning_rate.LINK, Symptom.RATE) in self._reported:
            return None
        learning_rate.judge_rate(self.adapter, self.names, report := AuditReport())
        return next(iter(report.faults), None)

    def _speak_at_once(self, fault: Discrepancy | None) -> None:
        """Of a fault that every rank finds by itself, between audited steps too."""
        if fault is not None:
            number, reports = self.adapter.engine.steps_taken + 1, [AuditReport([fault.kind], [fault])]
            self._carried += reports if self._schedule.is_due else []
            findings = wording.make_findings([fault], f"step {number}", self.adapter, self.settings)
            self._speak(wording.make_record(number, reports, findings), [fault.symptom])

    def _around_backward(self, backward: Backward, adapter: OptimizerAdapter) -> object:
        self._mid_step = True
        self._framework.see_backward()
        if self._audited is None:
            return backward.proceed()
        with self._audited.window.inside_deepspeed(backward):
            return backward.proceed()

    def _around_end_of_backward(self, call: Call, adapter: OptimizerAdapter) -> object:
        self._mid_step = True
        if self._audited is None:
            return call.proceed()
        with self._audited.window.inside_deepspeed(ends_bare=True):
            return call.proceed()

    def _around_output_gradient(self, call: OutputGradient, adapter: OptimizerAdapter) -> object:
        result = call.proceed()
        if self._audited is not None:
            self.run_local(self._audited.window.see_output, call.gradient, result)
        return result

    def _around_zero_grad(self, call: Call, adapter: OptimizerAdapter) -> object:
        if self._audited is not None:
            self._audited.window.see_zero_grad()
        return call.proceed()

    def _see_set_gradient(self, call: SetGradient) -> None:
        if self._audited is not None:
            self._audited.window.see_set_gradient(call.param)

    def _around_step(self, call: Call, adapter: OptimizerAdapter) -> object:
        audited = self._audited
        if self._paused and adapter.coming_step_is_shared:
            self._paused = False
            self.run_local(self._prepare)
            audited = self._audited
        if audited is None:
            self._speak_at_once(self.run_local(self._judge_stray_rate))
            return call.proceed()
        self.run_local(audited.begin)
        try:
            return call.proceed()
        finally:
            if self._audited is audited:  # it has raised before its end, and gradients may be left
                self.run_local(self._prepare)

    def _around_inner_step(self, call: InnerStep, adapter: OptimizerAdapter) -> object:
        audited = self._audited
        if audited is None:
            return call.proceed()
        if not audited.has_begun:  # the script steps DeepSpeed's wrapper itself, past the engine
            audited.window.give_up()
            return call.proceed()
        self.run_local(audited.before_inner_step, call)
        result = call.proceed()
        self.run_local(audited.update.after_inner_step)
        return result

    def _prepare(self, previous: Any = None, stale_after_load: Collection[Any] = ()) -> None:
        self.detach()
        if self._schedule.is_due and not self._paused:
            with torch.inference_mode(False):  # A script may load in that mode, and the tables are written to later.
                self._audited = AuditedStep(
                    self.adapter, self.names(), self.run_local, previous, stale=stale_after_load
                )
            if self._mid_step:
                self._audited.window.doubts.add(Doubt.INTERRUPTED)
        self.renew_hooks()

    def _after_step(self, step: Step) -> None:
        audited, verdict, self._mid_step = self._audited, None, False
        if not step.shared_number:
            return self._pause(step)
        if self._schedule.is_due and not step.skipped:
            verdict = self.run_collective(lambda: self._judge_step(step))
        self._schedule.note_step(step.shared_number, step.skipped)
        if self._schedule.is_due or audited is not None:
            self.run_local(self._prepare, audited and audited.gradient.expected)
        if verdict is not None:
            self._speak(*verdict)
            self._count_towards_all_clear(verdict[0])

    def _pause(self, step: Step) -> None:
        """The other replicas may be anywhere, so nothing is compared, and the schedule stands still."""
        was_due, self._paused = self._audited is not None, True
        if was_due:
            self.run_local(self._prepare)
            not_judged = dict.fromkeys((gradient.LINK, update.LINK, "replicas"), Doubt.UNREDUCED.value)
            self._speak(AuditRecord(step.number, None, [], (), not_judged), [])

    def _judge_step(self, step: Step) -> Verdict:
        assert self._audited is not None
        reports = self.exchange(parallel.gather_over_model, self._audited.judge(self.exchange, step, self._replicas))
        joint = AuditReport(
            faults=copies.judge_copies(reports) or norm.judge_norm(step, reports, not self.settings.observe)
        )
        carried, self._carried = self._carried, []
        return self._agree(step.number, f"step {step.number}", [*reports, joint, self._framework.report(), *carried])

    def _agree(self, number: int, moment: str, reports: Sequence[AuditReport]) -> Verdict:
        faults = wording.distinct_faults(reports)
        if any(fault.symptom is Symptom.EDIT for fault in faults):
            self.adapter.engine.features.add(Feature.WEIGHT_EDIT)
        findings = wording.make_findings(faults, moment, self.adapter, self.settings)
        own = wording.make_record(number, reports, findings), [fault.symptom for fault in faults]
        return self.exchange(parallel.from_first_rank, own)

    def _around_save(self, save: Save, adapter: OptimizerAdapter) -> object:
        folder = save_load.folder_of_save(save, adapter.engine)
        self._resume.forget(folder)
        result = save.proceed()
        self.run_collective(lambda: self._resume.note_save(self.exchange, save, folder, self._saved_names()))
        return result

    def _saved_names(self) -> dict[Any, str]:
        names = set(self._known.values())
        return {param: name for param, name in self.names().items() if id(param) in self._known or name in names}

    def _around_load(self, load: Load, adapter: OptimizerAdapter) -> object:
        limit, masters = adapter.clip_limit, self.run_local(weights.master_checksums, adapter)
        result = load.proceed()
        if (folder := save_load.folder_of_load(load, result)) is None:
            return result
        limits = resume.ClipLimits(limit, save_load.saved_config(result).get("gradient_clipping"))
        self._framework.forget()
        verdict = self.run_collective(lambda: self._judge_load(load, folder, limits))
        if verdict is not None:
            self._schedule.note_load()
        # A checkpoint may hold other weights than masters, such as an average. So only those that it has left count.
        has_passed = verdict is not None and resume.LINK in verdict[0].passed
        stale = None if has_passed else self.run_local(weights.left_by_load, adapter, masters)
        self.run_local(self._prepare, None, stale or ())
        if verdict is not None:
            self._speak(*verdict)
        elif not adapter.ranks_are_together:
            not_judged = {resume.LINK: "the ranks did not all load this checkpoint at the same time"}
            self._speak(AuditRecord(adapter.engine.steps_taken, None, [], (), not_judged), [])
        return result

    def _judge_load(self, load: Load, folder: Path, limits: resume.ClipLimits) -> Verdict:
        self._carried = [self._resume.judge(self.exchange, load, folder, limits, self._saved_names())]
        step = self.adapter.engine.steps_taken
        return self._agree(step, f"the resume at step {step}", self._carried)

    def _speak(self, record: AuditRecord, symptoms: Sequence[Symptom]) -> None:
        """Each kind of finding is warned of once."""
        self.last = record
        for subscriber in self.subscribers:
            subscriber(record)
        if record.findings and self.settings.strict:
            texts = "\n  ".join(finding.text for finding in record.findings)
            raise GradfixError(f"{texts}\n  (This is an error because strict is on.)")
        known = set(self._reported)
        for finding, symptom in zip(record.findings, symptoms):
            if (finding.kind, symptom) not in known:
                self._reported.add((finding.kind, symptom))
                self.warn(finding.text)

    def _count_towards_all_clear(self, record: AuditRecord) -> None:
        if len(self._first_records) < FIRST_STEPS:
            self._first_records.append(record)
            if len(self._first_records) == FIRST_STEPS and not self._reported:
                messages.info(self.adapter.engine.signed(wording.all_clear(self._first_records)))
