"""Decides which steps are audited, calls the audit's checks at the right times, and reports what they find."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import messages
from ..audit import confirmation, wording
from ..audit.audited_step import AuditedStep
from ..audit.capture.window import Doubt
from ..audit.checks import CHECKS, ResumeCheck
from ..audit.record import AuditRecord, AuditReport, Discrepancy, Finding
from ..audit.schedule import FIRST_STEPS, Schedule
from ..compat import adapters, fp32_reduction, gradient_path, parallel
from ..compat.checkpoints import save_load
from ..compat.hooks import Call, Hooks, points
from ..compat.hooks.calls import Backward, InnerStep, Load
from ..compat.optimizers.adapter import OptimizerAdapter
from ..errors import GradfixError
from ..patches import PATCH_NAMES
from ..run_info import Run, Symptom
from ..settings import Settings
from ..step import Listener, Phase, Step
from ..utils.lazy import torch
from .base import Callback


class _Verdict(NamedTuple):
    record: AuditRecord
    symptoms: Sequence[Symptom] = ()  # There is one for each of the record's findings.
    severity: Mapping[str, bool] = {}  # It has the kinds that this step has shown, without those from a load.


class Audit(Callback):
    """Runs the checks of `audit.checks.CHECKS`, and merges their reports into one record for all ranks.

    It holds an `AuditedStep` from the end of the step before a due one until that is judged, and only then has hooks on
    the model. It pauses while the script keeps the reduction off, since the other replicas may then be anywhere.
    """

    subject = "The audit"

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(adapter, run, settings)
        self.last: AuditRecord | None = None
        self.subscribers: list[Callable[[AuditRecord], object]] = []
        self.reported: set[tuple[str, Symptom]] = set()  # These kinds of finding have had their warning.
        self.backward_count = 0
        self._schedule = Schedule(settings.audit_every)
        self._confirmation = confirmation.Confirmation()
        self._checks = [kind(self) for kind in CHECKS]
        self._audited: AuditedStep | None = None
        self._carried: list[AuditReport] = []  # These are from the build or a load, for the next step's record.
        self._first_records: list[AuditRecord] = []
        self._extent: dict[str, str] = {}
        self._mid_step = False  # A backward has run since the last step.
        self._paused = False

    @staticmethod
    def is_wanted(settings: Settings) -> bool:
        return settings.audit_every > 0

    def start(self) -> None:
        self._carried = [AuditReport()]
        for check in self._checks:
            check.start(self._carried[0])
        self._audit_coming_step(first=True)

    def applied_patches(self) -> list[str]:
        """Lists those that any of the engine's plans has turned on."""
        return [name for name in self.host.contexts if name in PATCH_NAMES]

    def detach(self) -> None:
        if self._audited is not None:
            self._audited.window.remove_hooks()
        self._audited = None
        for check in self._checks:
            check.reset()

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.GRADIENTS_FINAL: self._on_final_gradients, Phase.RECORDED: self._after_step}

    def outer_hooks(self) -> Hooks:
        return [
            points.BACKWARD.on(self._around_backward),
            points.BACKWARD_EPILOGUE.on(self._around_end_of_backward),
            points.REDUCE.on(self._around_end_of_backward),
            points.MODEL_STEP.on(self._around_step),
            points.LOAD_CHECKPOINT.on(self._around_load),
            *(hook for check in self._checks for hook in check.outer_hooks(self._audited)),
            *(fp32_reduction.HOOKS if self.adapter.widens_reduction else ()),
        ]

    def inner_hooks(self) -> Hooks:
        hooks = [hook for check in self._checks for hook in check.inner_hooks(self._audited)]
        if self._audited is not None:
            hooks.append(points.INNER_STEP.on(self._around_inner_step))
        return hooks

    def _prepare(self) -> None:
        """Drop the step that was audited, and set up the coming one if it is due."""
        self.detach()
        if self._schedule.is_due and not self._paused:
            self._audit_coming_step(first=False)
        self.renew_hooks()

    def _audit_coming_step(self, first: bool) -> None:
        with torch.inference_mode(False):  # A script may load in that mode, and the tables are written to later.
            self._audited = AuditedStep(self, first)
            for check in self._checks:
                check.prepare(self._audited)
        if self._mid_step:
            self._audited.window.doubts.add(Doubt.INTERRUPTED)

    def _around_backward(self, backward: Backward, adapter: OptimizerAdapter) -> object:
        self._mid_step = True
        self.backward_count += 1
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

    def _around_step(self, call: Call, adapter: OptimizerAdapter) -> object:
        if self._paused and adapter.coming_step_is_shared:
            self._paused = False
            self.run_local(self._prepare)
        if (audited := self._audited) is None:
            for fault in self.run_local(self._faults_in_unaudited_step) or ():
                self.report_now(fault)
            return call.proceed()
        self.run_local(audited.end_backwards)
        for check in self._checks:
            self.run_local(check.before_step, audited)
        try:
            return call.proceed()
        finally:
            if self._audited is audited:  # The step has raised before its end, and gradients may be left.
                self.run_local(self._prepare)

    def _faults_in_unaudited_step(self) -> list[Discrepancy]:
        return [fault for check in self._checks if (fault := check.before_unaudited_step())]

    def _on_final_gradients(self, step: Step) -> None:
        if (audited := self._audited) is not None and audited.has_begun:
            for check in self._checks:
                self.run_local(check.on_final_gradients, audited)

    def _around_inner_step(self, call: InnerStep, adapter: OptimizerAdapter) -> object:
        if (audited := self._audited) is None:
            return call.proceed()
        if not audited.has_begun:  # The script steps DeepSpeed's wrapper itself, and bypasses the engine.
            audited.window.give_up()
            return call.proceed()
        for check in self._checks:
            self.run_local(check.before_inner_step, audited, call)
        result = call.proceed()
        for check in self._checks:
            self.run_local(check.after_inner_step)
        return result

    def _after_step(self, step: Step) -> None:
        was_audited, verdict, self._mid_step = self._audited is not None, None, False
        if not step.shared_number:
            return self._pause(step)
        if self._schedule.is_due and not step.skipped:
            verdict = self.run_collective(lambda: self._judge_step(step))
        self._schedule.note_step(step.shared_number, step.skipped)
        confirmed = self._follow_up(verdict) if verdict else set()
        if self._schedule.is_due or was_audited:
            self.run_local(self._prepare)
        if verdict is not None:
            self._publish(verdict)
            self._count_towards_all_clear(verdict.record)
            self._stop_for([each for each in verdict.record.findings if each.kind in confirmed])

    def _follow_up(self, verdict: _Verdict) -> set[str]:
        """Prepares the next step for what this one has shown. Returns the kinds of fault that are confirmed."""
        if Symptom.ROUNDED_REDUCTION in verdict.symptoms:
            self.adapter.widens_reduction = not fp32_reduction.why_not(self.adapter.engine, self.settings)
        confirmed, has_news = self._confirmation.note(verdict.severity)
        if has_news:
            self._schedule.add_next_step()
        if not self._schedule.is_due:
            self._confirmation.forget()
        return confirmed

    def _stop_for(self, findings: Sequence[Finding]) -> None:
        settings = self.settings
        if not findings or confirmation.NAME in settings.disable:
            return
        if settings.observe and all(each.patches for each in findings):
            return  # Without observe, these would be repaired.
        run = adapters.describe(self.adapter)
        if not confirmation.has_asked_for_stock(settings, self.host.decisions, run):
            cause = "\n  ".join([*(each.text for each in findings), "Two audits in a row have found this."])
            self.stop_now(confirmation.NAME, cause)

    def _pause(self, step: Step) -> None:
        """Compare nothing, and leave the schedule where it is."""
        self._paused = True
        if self._audited is not None:
            self.run_local(self._prepare)
            not_judged = {check.name: Doubt.UNREDUCED.value for check in self._checks if check.needs_reduction}
            self._publish(_Verdict(AuditRecord(step.number, None, [], (), not_judged)))

    def _judge_step(self, step: Step) -> _Verdict:
        audited, own = self._audited, AuditReport()
        assert audited is not None
        audited.layout.require_same_rows(self.exchange)
        for check in self._checks:
            check.judge(audited, step, own)
        own.runs_scripts_code = gradient_path.may_be_scripts_doing(self.adapter)
        self._extent.update(own.extent)
        reports = self.exchange(parallel.gather_over_model, own)
        joint = AuditReport(faults=[each for check in self._checks for each in check.judge_whole_model(step, reports)])
        carried, self._carried = self._carried, []
        verdict = self._verdict(step.number, f"step {step.number}", [*reports, joint, *carried])
        verdict = verdict._replace(severity=confirmation.severity([*reports, joint]))
        return self.exchange(parallel.from_first_rank, verdict)

    def _around_load(self, load: Load, adapter: OptimizerAdapter) -> object:
        for check in self._checks:
            self.run_local(check.before_load)
        result = load.proceed()
        if (folder := save_load.folder_of_load(load, result)) is None:
            return result
        verdict = self.run_collective(lambda: self._judge_load(load, folder, save_load.saved_config(result)))
        if verdict is not None:
            self._schedule.add_next_step()
        self.run_local(self._prepare)
        for check in self._checks:
            self.run_local(check.after_load, self._audited, verdict.record if verdict else None)
        if verdict is not None:
            self._publish(verdict)
        elif not adapter.ranks_are_together:
            not_judged = {ResumeCheck.name: "the ranks did not all load this checkpoint at the same time"}
            self._publish(_Verdict(AuditRecord(adapter.engine.steps_taken, None, [], (), not_judged)))
        return result

    def _judge_load(self, load: Load, folder: Path, saved_config: Mapping[str, Any]) -> _Verdict:
        self._carried, number = [AuditReport()], self.adapter.engine.steps_taken
        for check in self._checks:
            check.judge_load(load, folder, saved_config, self._carried[0])
        verdict = self._verdict(number, f"the resume at step {number}", self._carried)
        return self.exchange(parallel.from_first_rank, verdict)

    def _verdict(self, number: int, occasion: str, reports: Sequence[AuditReport]) -> _Verdict:
        faults = wording.distinct_faults(reports)
        findings = wording.make_findings(faults, occasion, self.adapter, self.settings)
        return _Verdict(wording.make_record(number, reports, findings), [fault.symptom for fault in faults])

    def report_now(self, fault: Discrepancy | None) -> None:
        """Report a fault that every rank has found by itself. This raises under strict, so keep it out of run_local."""
        if fault is not None:
            number, report = self.adapter.steps_taken + 1, AuditReport([fault.kind], [fault])
            if self._schedule.is_due:
                self._carried.append(report)
            self._publish(self._verdict(number, f"step {number}", [report]))

    def _publish(self, verdict: _Verdict) -> None:
        """Each kind of finding gets a warning only the first time."""
        self.last = record = verdict.record
        for subscriber in self.subscribers:
            subscriber(record)
        if record.findings and self.settings.strict:
            texts = "\n  ".join(finding.text for finding in record.findings)
            raise GradfixError(f"{texts}\n  (This is an error because strict is on.)")
        known = set(self.reported)
        for finding, symptom in zip(record.findings, verdict.symptoms):
            if (finding.kind, symptom) not in known:
                self.reported.add((finding.kind, symptom))
                self.warn(finding.text)

    def _count_towards_all_clear(self, record: AuditRecord) -> None:
        if len(self._first_records) < FIRST_STEPS:
            self._first_records.append(record)
            if len(self._first_records) == FIRST_STEPS and not self.reported:
                messages.info(self.adapter.engine.signed(wording.all_clear(self._first_records, self._extent)))
