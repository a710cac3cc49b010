"""How the wrappers without ZeRO skip. They have no branch for it after their norm, so the step is left from there."""

from __future__ import annotations

from abc import abstractmethod

from ..hooks import points
from ..hooks.call import Call
from ..hooks.points import Hooks
from .adapter import OptimizerAdapter


class _Skipped(Exception):
    """Leaves a step before it has changed anything."""


class EarlyExitAdapter(OptimizerAdapter):
    def inner_hooks(self) -> Hooks:
        return [*super().inner_hooks(), points.OPTIMIZER_STEP.on(_tidy_up_if_left, only=EarlyExitAdapter)]

    def leave_if_skipped(self, scaled_norm: float) -> None:
        """Call it where DeepSpeed has the step's norm."""
        self.step.take_norm(self._agreed_norm(scaled_norm) if self.has_rules else scaled_norm)
        if self.has_rules:
            self.decide(self.found_overflow)  # in bf16, FP16_Optimizer goes on after its scan has found one
            if self.step.skipped:
                raise _Skipped

    @abstractmethod
    def _agreed_norm(self, scaled_norm: float) -> float:
        """inf if the gradient is bad on any rank."""

    @abstractmethod
    def _tidy_up(self) -> None: ...


def _tidy_up_if_left(step: Call, adapter: EarlyExitAdapter) -> object:
    try:
        return step.proceed()
    except _Skipped:
        adapter._tidy_up()
        return True
