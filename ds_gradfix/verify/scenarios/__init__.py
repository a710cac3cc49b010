"""Each patch's scenarios, in a module of its name. The tests, the matrix and `ds-gradfix verify` all run these."""

from importlib import import_module

from ...patches import WITH_PAGES
from .scenario import CLIP, CONTROLS, FAMILIES, Scenario

__all__ = ["CLIP", "CONTROLS", "FAMILIES", "SCENARIOS", "STACK_SCENARIOS", "Scenario"]

_OF_NOTICES = tuple(f"notices.{topic}" for topic in ("rates", "optimizers", "precision", "zero", "layers"))
_ALL: tuple[Scenario, ...] = tuple(
    scenario
    for name in (*WITH_PAGES, *_OF_NOTICES)
    for scenario in import_module(f"{__name__}.{name.replace('-', '_')}").SCENARIOS
)
SCENARIOS = tuple(each for each in _ALL if each.job is None)  # these need only DeepSpeed
STACK_SCENARIOS = tuple(each for each in _ALL if each.job is not None)
