"""The reasons to skip a step. The rules are asked in turn, and the first that objects decides."""

from __future__ import annotations

from ..settings import Settings
from .step import SkipReason, Step


def skip_nonfinite(settings: Settings, step: Step) -> SkipReason | None:
    """A gradient with a NaN or an inf, or whose square overflows, is never applied."""
    return step.reason_for_bad_gradient if step.norm_is_bad else None


def skip_spike(settings: Settings, step: Step) -> SkipReason | None:
    """With `skip_spikes`, a step whose norm is far above the recent ones is not applied."""
    return "spike" if step.norm_is_shared and 0 < settings.skip_spikes < step.times_typical else None


RULES = (skip_nonfinite, skip_spike)
