from dataclasses import replace

from ..replay import muon
from ..replay.case import Case
from ..replay.closed_form import WHOLE_GRADIENTS
from ..replay.muon import CONFIG, HAS_MUON, HAS_MUON_UNDER_ZERO3
from .scenario import measured

_CASE = Case(stage=2, zero=WHOLE_GRADIENTS, config=CONFIG)

SCENARIOS = [
    measured("muon-scale", "fp16", muon.measure, replace(_CASE, precision="fp16"), HAS_MUON),
    measured("muon-scale", "zero3", muon.measure, replace(_CASE, stage=3, accumulation=3), HAS_MUON_UNDER_ZERO3),
]
