from ..replay.case import Case
from .scenario import Scenario

SCENARIOS = [
    Scenario("routed-experts", "zero2", Case(stage=2, routed=True, accumulation=2), hangs_stock=True),
    Scenario("routed-experts", "zero1", Case(stage=1, routed=True), hangs_stock=True),
]
