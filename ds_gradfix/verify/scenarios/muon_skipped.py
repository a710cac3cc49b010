from dataclasses import replace

from ..replay import muon
from ..replay.case import Case
from ..replay.closed_form import WHOLE_GRADIENTS
from ..replay.muon import CONFIG, HAS_MUON
from .scenario import measured

_CASE = Case(zero=WHOLE_GRADIENTS, config=CONFIG)
_WIDE = replace(_CASE, stage=1, precision="bf16", accumulation_dtype="fp32")

SCENARIOS = [
    measured("muon-skipped", "plain", muon.measure, _CASE, HAS_MUON, "without zero"),
    measured(
        "muon-skipped", "fp16", muon.measure, replace(_CASE, precision="fp16", clip=1.0), HAS_MUON, "without zero"
    ),
    measured("muon-skipped", "offload", muon.measure, replace(_CASE, stage=2, offload=True), HAS_MUON, "offload"),
    measured("muon-skipped", "bf16-optimizer", muon.measure, _WIDE, f"{HAS_MUON},!=0.19.7", "bf16"),
]
