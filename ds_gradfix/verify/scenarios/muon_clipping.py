from dataclasses import replace

from ..replay import muon
from ..replay.case import Case
from ..replay.closed_form import WHOLE_GRADIENTS
from ..replay.muon import CONFIG, HAS_MUON, HAS_MUON_UNDER_ZERO3
from .scenario import measured

_CASE = Case(stage=2, precision="bf16", clip=1.0, zero=WHOLE_GRADIENTS, config=CONFIG)

SCENARIOS = [
    measured("muon-clipping", "zero2", muon.measure, _CASE, HAS_MUON),
    measured("muon-clipping", "zero3", muon.measure, replace(_CASE, stage=3, ranks=3), HAS_MUON_UNDER_ZERO3),
    measured("muon-clipping", "offload", muon.measure, replace(_CASE, offload=True), HAS_MUON),
]
