"""Skips a step in the wrappers without ZeRO. They have no branch for that after their norm, so we leave from there."""

from abc import abstractmethod

from ..hooks import Call, Hooks, points
from .adapter import OptimizerAdapter
from .step_owner import LeaveStep


class EarlyExitAdapter(OptimizerAdapter):
    def inner_hooks(self) -> Hooks:
        return [*super().inner_hooks(), points.OPTIMIZER_STEP.on(_catch_early_exit, only=EarlyExitAdapter)]

    def leave_if_skipped(self, scaled_norm: float) -> None:
        """Call this where DeepSpeed has the step's norm."""
        self.step.take_norm(self._agreed_norm(scaled_norm) if self.has_rules else scaled_norm)
        if self.has_rules:
            self.decide(self.found_overflow)  # In bf16, FP16_Optimizer goes on after it has found an overflow.
            if self.step.skipped:
                raise LeaveStep

    @abstractmethod
    def _agreed_norm(self, scaled_norm: float) -> float:
        """Returns the norm, or inf if the gradient is bad on any rank."""

    @abstractmethod
    def _tidy_up(self) -> None:
        """Clears what the rest of DeepSpeed's step would have cleared."""


def _catch_early_exit(step: Call, adapter: EarlyExitAdapter) -> object:
    try:
        return step.proceed()
    except LeaveStep:
        adapter._tidy_up()
        return True
