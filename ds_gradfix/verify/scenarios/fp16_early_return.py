from math import inf

from ..replay.case import InjectedFault
from .scenario import TIMERS, on_family

SCENARIOS = [
    on_family("fp16-early-return", "fused", fault=InjectedFault(inf), proves="early return"),
    on_family("fp16-early-return", "fused", "timed", fault=InjectedFault(inf), config=TIMERS, proves="early return"),
    on_family("fp16-early-return", "fused", "static-scale", scale_window=None, proves="no timers"),
]
