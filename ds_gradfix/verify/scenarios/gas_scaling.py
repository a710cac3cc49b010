"""Scenarios for gas-scaling."""

from __future__ import annotations

from ..replay.case import Case
from .scenario import Scenario, on_family

SCENARIOS = [
    *(on_family("gas-scaling", each, "trainer", accumulation=2, boundaries="trainer") for each in ("plain", "zero3")),
    on_family("gas-scaling", "plain", "penalty", accumulation=3, loss="penalty"),
    on_family("gas-scaling", "pipeline"),
    Scenario("gas-scaling", "no-sync", Case(stage=1, accumulation=2, boundaries="no_sync"), (">=0.16.0",)),
]
