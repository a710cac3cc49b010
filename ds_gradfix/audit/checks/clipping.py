"""Checks that no applied gradient is larger than the script's own clip_grad_norm_ allows."""

from __future__ import annotations

from ...compat.hooks import Hooks, points
from ...compat.hooks.loop_calls import ScriptClip
from ...compat.optimizers.adapter import OptimizerAdapter
from ...run_info import Symptom
from ...step import Phase, Step
from ..audited_step import AuditedStep
from ..record import AuditReport, Discrepancy
from .base import Check

_ROUNDING = 1.02  # The script may clip gradients in bf16.


class ClippingCheck(Check):
    """It goes by the step's norm, which the gradient check compares with what the optimizer has received."""

    name = "clipping"
    _asked: tuple[Step, int, float] | None = None  # The limit counts only if it came after the step's last backward.
    _may_have_grown = False  # The script has clipped them itself, or has set gradients since.

    def outer_hooks(self, audited: AuditedStep | None) -> Hooks:
        return [points.SCRIPT_CLIP.on(self._around_clipping)]

    def _around_clipping(self, clip: ScriptClip, adapter: OptimizerAdapter) -> object:
        self.host.report_now(self.host.run_local(self._see_clipping, clip))
        return clip.proceed()

    def _see_clipping(self, clip: ScriptClip) -> Discrepancy | None:
        step, last, loop = self.adapter.step, self.adapter.history.last, self.adapter.training_loop
        is_trainers = loop is not None and loop.is_trainer and not loop.in_micro_batch
        if is_trainers or step.phase > Phase.BACKWARD or clip.limit == float("inf") or not clip.is_like_deepspeeds:
            return None
        if step.backwards:
            self._asked = step, self.host.backward_count, clip.limit
            self._may_have_grown = not (clip.is_in_vain or self.adapter.scales_loss)
            step.before_gradient_write.append(self._note_write)
        elif loop and loop.backwards and last and not last.skipped and not self._has_reported:
            return self._compare(last.grad_norm_post_clip, clip.limit, "accelerate had already made that update.")
        return None

    def _note_write(self) -> None:
        self._may_have_grown = True

    @property
    def _has_reported(self) -> bool:
        return (self.name, Symptom.SCRIPTS_LIMIT) in self.host.reported

    def judge(self, audited: AuditedStep, step: Step, report: AuditReport) -> None:
        if self._asked and self._asked[:2] == (step, self.host.backward_count) and not self.adapter.has_own_clipping:
            report.checks.append(self.name)
            if (norm := step.norms()[1]) is None:
                report.not_judged[self.name] = "the config turns the norm off"
            if (fault := self._compare(norm, self._asked[2])) and self._may_have_grown:
                report.not_judged[self.name] = "the script has added to the gradients after it clipped them"
            elif fault:
                report.faults.append(fault)

    def _compare(self, norm: float | None, limit: float, explanation: str = "") -> Discrepancy | None:
        if norm is None or not norm > _ROUNDING * limit:
            return None
        headline = f"clip_grad_norm_ was given {limit:g}, but a gradient of norm {norm:.4g} was applied."
        return Discrepancy(self.name, Symptom.SCRIPTS_LIMIT, [], headline, explanation, 1 - limit / norm)
