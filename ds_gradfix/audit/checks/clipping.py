"""Checks that no applied gradient is larger than the script's own clip_grad_norm_ allows."""

from __future__ import annotations

from typing import Any

from ...compat.hooks import Hooks, points
from ...compat.hooks.loop_calls import ScriptClip
from ...compat.optimizers.adapter import OptimizerAdapter
from ...run_info import Symptom
from ...step import Phase, Step
from ..audited_step import AuditedStep
from ..record import AuditReport, Discrepancy
from .base import Check

_ROUNDING = 1.02  # The script may clip gradients in bf16.
_LEAST_NORM = 1e-3  # No script means to clip the true gradient to less.


class ClippingCheck(Check):
    """It goes by the step's norm, which the gradient check compares with what the optimizer has received."""

    name = "clipping"
    _asked: tuple[Step, int, float] | None = None  # The limit counts only if it came after the step's last backward.
    _found_norm: Any = None  # The script's latest call has returned this.
    _meets_scale = False  # That call has reached gradients that still carry the loss scale.
    _may_have_grown = False  # The script has clipped them itself, or has set gradients since.

    def outer_hooks(self, audited: AuditedStep | None) -> Hooks:
        return [points.SCRIPT_CLIP.on(self._around_clipping)]

    def _around_clipping(self, clip: ScriptClip, adapter: OptimizerAdapter) -> object:
        self.host.report_now(self.host.run_local(self._see_clipping, clip))
        self._found_norm = result = clip.proceed()
        return result

    def _see_clipping(self, clip: ScriptClip) -> Discrepancy | None:
        self._meets_scale = False
        step, last, loop = self.adapter.step, self.adapter.history.last, self.adapter.training_loop
        is_trainers = loop is not None and loop.is_trainer and not loop.in_micro_batch
        if is_trainers or step.phase > Phase.BACKWARD or clip.limit == float("inf") or not clip.is_like_deepspeeds:
            return None
        if step.backwards:
            self._asked = step, self.host.backward_count, clip.limit
            self._may_have_grown = not (clip.is_in_vain or self.adapter.scales_loss)
            self._meets_scale = self.adapter.scales_loss and not (clip.is_in_vain or self.adapter.partitioned)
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
            elif fault := fault or self._judge_scale(step, self._asked[2]):
                report.faults.append(fault)

    def _judge_scale(self, step: Step, limit: float) -> Discrepancy | None:
        """A limit that is large beside the loss scale may have been multiplied by it."""
        norm = step.norms()[1]
        if not (self._meets_scale and norm and step.loss_scale > 1 and limit / step.loss_scale < _LEAST_NORM):
            return None
        if not norm * step.loss_scale <= _ROUNDING * limit < float(self._found_norm or 0):
            return None
        headline = f"clip_grad_norm_ was given {limit:g}, and has shrunk the gradient to a norm of {norm:.4g}."
        explanation = f"The gradients still carried the loss scale of {step.loss_scale:g}."
        return Discrepancy(self.name, Symptom.SCRIPTS_LIMIT, [], headline, explanation)

    def _compare(self, norm: float | None, limit: float, explanation: str = "") -> Discrepancy | None:
        if norm is None or not norm > _ROUNDING * limit:
            return None
        headline = f"clip_grad_norm_ was given {limit:g}, but a gradient of norm {norm:.4g} was applied."
        return Discrepancy(self.name, Symptom.SCRIPTS_LIMIT, [], headline, explanation, 1 - limit / norm)
