"""Scenarios for fp16-early-return."""

from __future__ import annotations

from math import inf

from ..replay.case import Fault
from .scenario import TIMERS, on_family

SCENARIOS = [
    on_family("fp16-early-return", "fused", fault=Fault(inf), proves="early return"),
    on_family("fp16-early-return", "fused", "timed", fault=Fault(inf), config=TIMERS, proves="early return"),
    on_family("fp16-early-return", "fused", "static-scale", scale_window=None, proves="no timers"),
]
