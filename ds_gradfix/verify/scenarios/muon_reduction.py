"""Scenarios for muon-reduction."""

from __future__ import annotations

import functools

from ..replay.case import Case
from ..replay.closed_form import HAS_MUON, MUON, muon, run_closed_form
from .scenario import Scenario

_RUN = functools.partial(run_closed_form, muon)

SCENARIOS = [
    Scenario(
        "muon-reduction", "zero2", Case(stage=2, zero={"reduce_bucket_size": 1000}, config=MUON), HAS_MUON, runner=_RUN
    ),
]
