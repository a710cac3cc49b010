"""Scenarios for moe-norm."""

from __future__ import annotations

from .scenario import CLIP, on_family

_DENSE_LAYERS = ("stem", "early", "optional", "middle", "late", "head")  # frozen, so that the experts make up the norm

SCENARIOS = [
    on_family("moe-norm", "plain", proves="plain or fused", experts=2, clip=CLIP, frozen=_DENSE_LAYERS),
    on_family("moe-norm", "unfused", proves="unfused", experts=2, clip=CLIP, frozen=_DENSE_LAYERS),
    on_family("moe-norm", "fused", "experts-only", proves="plain or fused", experts=2, clip=CLIP, frozen=_DENSE_LAYERS),
    # At the usual loss scale, this model's scaled expert gradients are about as large as the weights taken for them.
    on_family(
        "moe-norm",
        "fused",
        proves="plain or fused",
        experts=2,
        clip=CLIP,
        config={"fp16": {"enabled": True, "initial_scale_power": 4}},
    ),
]
