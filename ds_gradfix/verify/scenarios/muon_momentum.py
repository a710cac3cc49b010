from dataclasses import replace
from math import nan

from ..replay import muon
from ..replay.case import Case, InjectedFault
from ..replay.closed_form import WHOLE_GRADIENTS
from ..replay.muon import CONFIG, HAS_MUON, HAS_MUON_UNDER_ZERO3
from .scenario import measured

_CASE = Case(stage=2, precision="bf16", fault=InjectedFault(nan), zero=WHOLE_GRADIENTS, config=CONFIG)

SCENARIOS = [
    measured("muon-momentum", "zero2", muon.measure, _CASE, HAS_MUON, "zero12"),
    measured("muon-momentum", "zero3", muon.measure, replace(_CASE, stage=3), HAS_MUON_UNDER_ZERO3, "zero3"),
]
