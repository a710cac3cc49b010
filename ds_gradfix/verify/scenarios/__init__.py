"""Every patch's scenarios. The tests, the compatibility matrix and `ds-gradfix verify` all run these."""

from . import onebit, step, streams, updates
from .scenario import CLIP, CONTROLS, FAMILIES, Scenario

__all__ = ["CLIP", "CONTROLS", "FAMILIES", "SCENARIOS", "Scenario"]

SCENARIOS = (
    *step.SCENARIOS,
    *streams.SCENARIOS,
    *updates.SCENARIOS,
    *onebit.SCENARIOS,
)
