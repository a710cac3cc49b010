"""Scenarios for nonfinite-skip."""

from __future__ import annotations

from math import inf, nan

from ..replay.case import Case, Fault
from .scenario import CLIP, FAMILIES, TIMERS, Scenario, on_family

_BF16_WITHOUT_ZERO = (">=0.17.6",)

SCENARIOS = [
    *(on_family("nonfinite-skip", each, fault=Fault(nan), clip=CLIP, groups=3, optimizer="adam") for each in FAMILIES),
    on_family("nonfinite-skip", "plain", "unclipped-inf", fault=Fault(inf, rank=0)),
    on_family("nonfinite-skip", "plain", "pipeline", fault=Fault(nan), pipeline=2, accumulation=2),
    on_family("nonfinite-skip", "zero2", "huge", fault=Fault(1e25), ranks=3),
    on_family("nonfinite-skip", "zero3", "huge", fault=Fault(1e25, param="stem.bias")),
    on_family("nonfinite-skip", "bf16-optimizer", "zero-gradient", zero_loss_at=1, clip=CLIP),
    Scenario(
        "nonfinite-skip",
        "fused-bf16",
        Case(precision="bf16", fused=True, fault=Fault(nan), config=TIMERS),
        _BF16_WITHOUT_ZERO,
    ),
    Scenario("nonfinite-skip", "unfused-bf16-huge", Case(precision="bf16", fault=Fault(1e25)), _BF16_WITHOUT_ZERO),
]
