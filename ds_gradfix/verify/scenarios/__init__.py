"""Each patch's scenarios, in a module of its name. The tests, the matrix and `ds-gradfix verify` all run these."""

from importlib import import_module

from ...patches import PATCH_NAMES
from .scenario import CLIP, CONTROLS, FAMILIES, Scenario

__all__ = ["CLIP", "CONTROLS", "FAMILIES", "SCENARIOS", "Scenario"]

SCENARIOS: tuple[Scenario, ...] = tuple(
    scenario for name in PATCH_NAMES for scenario in import_module(f"{__name__}.{name.replace('-', '_')}").SCENARIOS
)
