"""Scenarios for silently wrong updates: accumulation, reduction, scale and clipping."""

from __future__ import annotations

from dataclasses import replace
from math import inf, nan

from ..case import Case, Fault
from .scenario import CLIP, FAMILIES, Scenario, on_family

_AUTOCAST = (">=0.17.2",)
# Up to 0.18.1, DeepSpeed raises for a weight that is larger than the bucket and is reduced in another dtype.
_FP16_AUTOCAST = Case(stage=2, autocast="fp16", clip=CLIP, groups=2, zero={"reduce_bucket_size": 100})
_DENSE_LAYERS = ("stem", "early", "optional", "middle", "late", "head")  # frozen, so that the experts make up the norm
_OVERLAP = {"overlap_comm": True}
_IMMEDIATE = {"bf16": {"enabled": True, "immediate_grad_update": True}}
_WITHOUT_ZERO = ("plain", "fused", "unfused")

SCENARIOS = [
    Scenario("autocast-clip", "zero2", _FP16_AUTOCAST, _AUTOCAST),
    Scenario("autocast-clip", "zero3-overflow", Case(stage=3, autocast="fp16", clip=CLIP, fault=Fault(inf)), _AUTOCAST),
    Scenario("autocast-clip", "second-engine", Case(stage=2, clip=CLIP, earlier_engine=_FP16_AUTOCAST), _AUTOCAST),
    *(
        on_family("resume-clip-limit", family, clip=1.0, resume_at=2, resume_clip=CLIP)
        for family in ("zero2", "bf16-optimizer", "fused", "unfused")
    ),
    *(on_family("scale-growth", family, scale_window=1, steps=4) for family in ("fused", "unfused", "zero1")),
    on_family("scale-growth", "zero3", precision="fp16", scale_window=1, steps=4),
    on_family("bf16-norm-ranks", "bf16-optimizer", unused="rank", clip=CLIP),
    Scenario(
        "bf16-norm-ranks",
        "bf16-optimizer-nan",
        replace(FAMILIES["bf16-optimizer"], unused="rank", fault=Fault(nan, param="optional.weight")),
        hangs_stock=True,
    ),
    *(on_family("moe-norm", family, experts=2, clip=CLIP, frozen=_DENSE_LAYERS) for family in ("plain", "unfused")),
    # At the usual loss scale, this model's scaled expert gradients are about as large as the weights taken for them.
    on_family("moe-norm", "fused", experts=2, clip=CLIP, config={"fp16": {"enabled": True, "initial_scale_power": 4}}),
    on_family("moe-gate", "zero2", experts=2),
    on_family("moe-accumulation", "plain", experts=2, accumulation=3, boundaries="repeated"),
    on_family("moe-scale", "plain", experts=2),
    on_family("moe-scale", "zero2", experts=2, ranks=4),
    on_family("moe-bucket-scale", "zero2", experts=2, zero={"reduce_bucket_size": 1000}),
    on_family("moe-reduction", "zero1", experts=2, zero={"contiguous_gradients": False}),
    *(on_family("model-parallel-norm", each, "pipeline", pipeline=2, tied=True, clip=CLIP) for each in _WITHOUT_ZERO),
    *(on_family("model-parallel-norm", each, "tensor", tensor_parallel=2, clip=CLIP) for each in _WITHOUT_ZERO[1:]),
    on_family("fp32-clip", "plain", "large", clip=CLIP),
    on_family("fp32-clip", "plain", "small", clip=10.0),
    *(on_family("gas-scaling", each, "trainer", accumulation=2, boundaries="trainer") for each in ("plain", "zero3")),
    on_family("gas-scaling", "plain", "penalty", accumulation=3, loss="penalty"),
    on_family("gas-scaling", "pipeline"),
    Scenario("gas-scaling", "no-sync", Case(stage=1, accumulation=2, boundaries="no_sync"), (">=0.16.0",)),
    on_family("zero1-leftovers", "zero1", accumulation=2, unused="last_micro", zero=_OVERLAP),
    on_family("zero1-leftovers", "zero1", "one-rank", accumulation=2, unused="rank_and_last_micro", zero=_OVERLAP),
    on_family("zero2-accumulation", "zero2", accumulation=3),
    on_family("zero2-accumulation", "zero2", "repeated", accumulation=2, boundaries="repeated"),
    on_family("offload-accumulation", "zero2-offload", accumulation=3),
    on_family("offload-accumulation", "zero2-offload", "unconfigured", accumulation=2, boundaries="unconfigured"),
    on_family("offload-accumulation", "zero2-offload", "last-unused", accumulation=2, unused="last_micro"),
    on_family("stale-gradients", "zero2-offload", unused="step", fault=Fault(nan, param="optional.weight")),
    on_family("stale-gradients", "zero3", unused="step"),
    on_family("stale-gradients", "zero3", "first-unused", accumulation=2, unused="first_micro"),
    on_family("stale-gradients", "zero3-offload", "last-unused", accumulation=2, unused="last_micro"),
    on_family("bf16-clearing", "bf16-optimizer", "two-forwards", loss="twice", accumulation=2),
    Scenario(
        "bf16-clearing",
        "bf16-optimizer-immediate",
        replace(FAMILIES["bf16-optimizer"], loss="twice", checkpointing="reentrant", config=_IMMEDIATE),
        (">=0.13.3",),
    ),
    on_family("unreduced-gradients", "zero1", accumulation=2, accumulation_dtype="fp32"),
    on_family("unreduced-gradients", "bf16-optimizer", accumulation=2),
    Scenario("bf16-stage0", "unfused", Case(precision="bf16", optimizer="momentum", resume_at=2), (">=0.17.6",)),
    on_family(
        "zero3-predivide",
        "zero3",
        zero={"reduce_scatter": False, "reduce_bucket_size": 16},
        config={"gradient_predivide_factor": 3.0},
    ),
]
