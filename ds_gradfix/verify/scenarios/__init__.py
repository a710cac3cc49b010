"""The scenarios that prove each patch. The tests, the matrix and `ds-gradfix verify` all run them."""

from importlib import import_module

from ...patches import WITH_PAGES
from ...patches.table import TOPICS
from . import crashes
from .scenario import CLIP, CONTROLS, FAMILIES, Scenario

__all__ = ["CLIP", "CONTROLS", "FAMILIES", "SCENARIOS", "STACK_SCENARIOS", "Scenario"]

_OWN = (name.replace("-", "_") for name in WITH_PAGES if name not in {each.patch for each in crashes.SCENARIOS})
_MODULES = (*_OWN, "crashes", *(f"table.{topic}" for topic in TOPICS))
_ALL: list[Scenario] = [each for module in _MODULES for each in import_module(f"{__name__}.{module}").SCENARIOS]
SCENARIOS = tuple(each for each in _ALL if each.job is None)  # These need only DeepSpeed.
STACK_SCENARIOS = tuple(each for each in _ALL if each.job is not None)  # These need Trainer or accelerate.
