"""Scenarios for muon-scale."""

from __future__ import annotations

import functools

from ..replay.case import Case
from ..replay.closed_form import HAS_MUON, MUON, WHOLE_GRADIENTS, muon, run_closed_form
from .scenario import Scenario

_RUN = functools.partial(run_closed_form, muon)

SCENARIOS = [
    Scenario(
        "muon-scale", "fp16", Case(stage=2, precision="fp16", zero=WHOLE_GRADIENTS, config=MUON), HAS_MUON, runner=_RUN
    ),
    Scenario(
        "muon-scale",
        "zero3",
        Case(stage=3, accumulation=3, zero=WHOLE_GRADIENTS, config=MUON),
        (">=0.18.9",),
        runner=_RUN,
    ),
]
