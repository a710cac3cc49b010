from ..replay.case import Case
from .scenario import Scenario

SCENARIOS = [
    Scenario("bf16-stage0", "unfused", Case(precision="bf16", optimizer="momentum", resume_at=2), (">=0.17.6",)),
]
