"""Scenarios for the optimizer step: its norm, its skip, its loss scale and its frozen parameters."""

from __future__ import annotations

from math import inf, nan
from typing import Any

from ..case import Case, Fault
from .scenario import CLIP, FAMILIES, Scenario, on_family

_BF16_WITHOUT_ZERO = (">=0.17.6",)
_TIMERS = {"wall_clock_breakdown": True}
_DRIFTING: dict[str, Any] = {"optimizer": "momentum", "weight_decay": 0.1, "clip": CLIP}
_FROZEN_LATER = {"frozen_later": ("middle", "head"), **_DRIFTING}

SCENARIOS = [
    *(on_family("post-clip-norm", family, check_norm=True, clip=CLIP, groups=2) for family in FAMILIES),
    on_family("post-clip-norm", "plain", "unclipped", check_norm=True),
    on_family("post-clip-norm", "zero1", "skipped", check_norm=True, fault=Fault(inf)),
    *(on_family("nonfinite-skip", each, fault=Fault(nan), clip=CLIP, groups=3, optimizer="adam") for each in FAMILIES),
    on_family("nonfinite-skip", "plain", "unclipped-inf", fault=Fault(inf, rank=0)),
    on_family("nonfinite-skip", "plain", "pipeline", fault=Fault(nan), pipeline=2, accumulation=2),
    on_family("nonfinite-skip", "zero2", "huge", fault=Fault(1e25), ranks=3),
    on_family("nonfinite-skip", "zero3", "huge", fault=Fault(1e25, param="stem.bias")),
    on_family("nonfinite-skip", "bf16-optimizer", "zero-gradient", zero_loss_at=1, clip=CLIP),
    Scenario(
        "nonfinite-skip",
        "fused-bf16",
        Case(precision="bf16", fused=True, fault=Fault(nan), config=_TIMERS),
        _BF16_WITHOUT_ZERO,
    ),
    Scenario("nonfinite-skip", "unfused-bf16-huge", Case(precision="bf16", fault=Fault(1e25)), _BF16_WITHOUT_ZERO),
    on_family("fp16-early-return", "fused", fault=Fault(inf)),
    on_family("fp16-early-return", "fused", "timed", fault=Fault(inf), config=_TIMERS),
    on_family("fp16-early-return", "fused", "static-scale", scale_window=None),
    *(on_family("frozen-params", family, "later", **_FROZEN_LATER) for family in FAMILIES),
    *(on_family("frozen-params", family, "before", frozen=("middle",), **_DRIFTING) for family in ("fused", "unfused")),
    *(
        on_family("frozen-params", family, "group", frozen=("middle",), frozen_group=True, groups=2, **_DRIFTING)
        for family in ("fused", "bf16-optimizer", "zero2", "zero3")
    ),
    *(
        on_family("frozen-params", family, "mid-step", accumulation=2, frozen_during="last_micro", **_FROZEN_LATER)
        for family in ("plain", "unfused", "zero2", "zero3")
    ),
    on_family("frozen-params", "zero2", "after-backward", frozen_during="after_backward", **_FROZEN_LATER),
    on_family("fp16-loss-scale", "fused", accumulation=2),
    on_family("fp16-loss-scale", "unfused", loss="outside"),
    on_family("fp16-loss-scale", "unfused", "pipeline", pipeline=2, accumulation=2),
    *(
        on_family("init-step", family, optimizer="adam", weight_decay=0.1)
        for family in ("fused", "unfused", "bf16-optimizer", "zero2", "zero3")
    ),
]
