from ..replay.case import Case
from .scenario import Scenario

SCENARIOS = [Scenario("warmup-groups", "plain", Case(scheduler="inherited", groups=2), (">=0.17.2",))]
