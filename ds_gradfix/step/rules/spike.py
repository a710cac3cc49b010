"""With skip_spikes, a step whose norm is far above the recent ones is not applied."""

from __future__ import annotations

from dataclasses import dataclass

from ...settings import Settings
from ..step import SkipReason, Step


@dataclass
class Spike:
    settings: Settings

    def judge(self, step: Step) -> SkipReason | None:
        return "spike" if step.norm_is_shared and 0 < self.settings.skip_spikes < step.times_typical else None
