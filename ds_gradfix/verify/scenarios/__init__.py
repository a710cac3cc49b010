"""Every patch's scenarios. The tests, the compatibility matrix and `ds-gradfix verify` all run these."""

from . import closed_form, onebit, step, streams, updates
from .scenario import CLIP, CONTROLS, FAMILIES, Scenario

__all__ = ["CLIP", "CONTROLS", "FAMILIES", "SCENARIOS", "Scenario"]

SCENARIOS = (
    *step.SCENARIOS,
    *updates.SCENARIOS,
    *closed_form.SCENARIOS,
    *onebit.SCENARIOS,
    *streams.SCENARIOS,
)
