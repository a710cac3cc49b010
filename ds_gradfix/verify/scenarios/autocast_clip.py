from math import inf

from ..replay.case import Case, InjectedFault
from .scenario import CLIP, Scenario

_AUTOCAST = (">=0.17.2",)
# Up to 0.18.1, DeepSpeed raises for a weight that is larger than the bucket and is reduced in another dtype.
_FP16_AUTOCAST = Case(stage=2, autocast="fp16", clip=CLIP, groups=2, zero={"reduce_bucket_size": 100})

SCENARIOS = [
    Scenario("autocast-clip", "zero2", _FP16_AUTOCAST, _AUTOCAST, proves="own scaler"),
    Scenario(
        "autocast-clip",
        "zero3-overflow",
        Case(stage=3, autocast="fp16", clip=CLIP, fault=InjectedFault(inf)),
        _AUTOCAST,
        proves="own scaler",
    ),
    Scenario(
        "autocast-clip",
        "second-engine",
        Case(stage=2, clip=CLIP, earlier_engine=_FP16_AUTOCAST),
        _AUTOCAST,
        proves="leaked scaler",
    ),
]
