from math import inf, nan

from ..replay.case import Case, InjectedFault
from .scenario import CLIP, FAMILIES, TIMERS, Scenario, on_family

_BF16_WITHOUT_ZERO = (">=0.17.6",)

SCENARIOS = [
    *(
        on_family("nonfinite-skip", each, fault=InjectedFault(nan), clip=CLIP, groups=3, optimizer="adam")
        for each in FAMILIES
    ),
    on_family("nonfinite-skip", "plain", "unclipped-inf", fault=InjectedFault(inf, rank=0)),
    on_family("nonfinite-skip", "plain", "pipeline", fault=InjectedFault(nan), pipeline=2, accumulation=2),
    on_family("nonfinite-skip", "zero2", "huge", fault=InjectedFault(1e25), ranks=3),
    on_family("nonfinite-skip", "zero3", "huge", fault=InjectedFault(1e25, param="stem.bias")),
    on_family("nonfinite-skip", "bf16-optimizer", "zero-gradient", zero_loss_at=1, clip=CLIP),
    Scenario(
        "nonfinite-skip",
        "fused-bf16",
        Case(precision="bf16", fused=True, fault=InjectedFault(nan), config=TIMERS),
        _BF16_WITHOUT_ZERO,
    ),
    Scenario(
        "nonfinite-skip", "unfused-bf16-huge", Case(precision="bf16", fault=InjectedFault(1e25)), _BF16_WITHOUT_ZERO
    ),
]
