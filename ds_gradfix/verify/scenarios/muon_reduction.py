from ..replay import muon
from ..replay.case import Case
from ..replay.muon import CONFIG, HAS_MUON
from .scenario import measured

_CASE = Case(stage=2, zero={"reduce_bucket_size": 1000}, config=CONFIG)

SCENARIOS = [measured("muon-reduction", "zero2", muon.measure, _CASE, HAS_MUON)]
