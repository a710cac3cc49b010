"""A gradient with a NaN or an inf, or whose square overflows, is never applied."""

from __future__ import annotations

from dataclasses import dataclass

from ...settings import Settings
from ..step import SkipReason, Step


@dataclass
class NonFinite:
    settings: Settings

    def judge(self, step: Step) -> SkipReason | None:
        return step.reason_for_bad_gradient if step.norm_is_bad else None
