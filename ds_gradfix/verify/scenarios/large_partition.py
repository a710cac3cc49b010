"""This patch has no scenario, as the kernel needs a GPU. tests/end_to_end/test_gpu.py proves it."""

from .scenario import Scenario

SCENARIOS: list[Scenario] = []
