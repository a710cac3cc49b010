from ..frameworks.job import FrameworkJob
from .scenario import under_framework

SCENARIOS = [
    under_framework("missing-accumulation", "trainer", FrameworkJob(count_in_config=False), "trainer"),
    under_framework("missing-accumulation", "accelerate", FrameworkJob("accumulate", count_in_config=False), "loop"),
]
