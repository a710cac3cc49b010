"""Scenarios for large-partition. It has none, as the kernel needs a GPU: see tests/end_to_end/test_gpu.py."""

from __future__ import annotations

from .scenario import Scenario

SCENARIOS: list[Scenario] = []
