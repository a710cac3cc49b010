"""Every patch's scenarios. The tests, the compatibility matrix and `ds-gradfix verify` all run these."""

from . import step, streams
from .scenario import CLIP, FAMILIES, Scenario

__all__ = ["CLIP", "FAMILIES", "SCENARIOS", "Scenario"]

SCENARIOS = (*step.SCENARIOS, *streams.SCENARIOS)
