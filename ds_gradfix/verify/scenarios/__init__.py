"""The scenarios that prove each patch. The tests, the matrix and `ds-gradfix verify` all run them.

Stock must be wrong in a scenario on just the releases that its patch declares. With the plugin, a repair must then make
the run right, a notice must warn, and a stop must raise on every rank. Everywhere else, the plugin must say nothing.
"""

from ...patches import PATCH_NAMES
from . import (
    crashes,
    exports,
    frameworks,
    gradients,
    initialising,
    layers,
    loading,
    loops,
    onebit,
    optimizers,
    paths,
    precision,
    reduction,
    schedules,
    streams,
)
from .scenario import CLIP, FAMILIES, Scenario

__all__ = ["CLIP", "FAMILIES", "SCENARIOS", "STACK_SCENARIOS", "Scenario"]

# Each has a list named SCENARIOS. Their order does not matter, as the scenarios get that of the patches.
_TOPICS = (
    crashes,
    exports,
    frameworks,
    gradients,
    initialising,
    layers,
    loading,
    loops,
    onebit,
    optimizers,
    paths,
    precision,
    reduction,
    schedules,
    streams,
)
_ALL: list[Scenario] = [each for topic in _TOPICS for each in topic.SCENARIOS]
_ALL.sort(key=lambda each: PATCH_NAMES.index(each.patch))
SCENARIOS = tuple(each for each in _ALL if each.job is None)  # These need only DeepSpeed.
STACK_SCENARIOS = tuple(each for each in _ALL if each.job is not None)  # These need Trainer or accelerate.
