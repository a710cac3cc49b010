"""Scenarios for the gradient norm."""

import functools
from math import inf

from ..replay.case import Case, InjectedFault
from ..replay.closed_form import run_closed_form, sparse
from .scenario import CLIP, FAMILIES, Scenario, on_family

# With these frozen, the experts make up the norm.
_DENSE_LAYERS = ("stem", "early", "optional", "middle", "late", "head")
_WITHOUT_ZERO = ("plain", "fused", "unfused")
_SPARSE = functools.partial(run_closed_form, sparse)


SCENARIOS = [
    *(on_family("post-clip-norm", family, check_norm=True, clip=CLIP, groups=2) for family in FAMILIES),
    on_family("post-clip-norm", "plain", "unclipped", check_norm=True),
    on_family("post-clip-norm", "zero1", "skipped", check_norm=True, fault=InjectedFault(inf)),
    on_family("moe-norm", "plain", proves="plain or fused", experts=2, clip=CLIP, frozen=_DENSE_LAYERS),
    on_family("moe-norm", "unfused", proves="unfused", experts=2, clip=CLIP, frozen=_DENSE_LAYERS),
    on_family("moe-norm", "fused", "experts-only", proves="plain or fused", experts=2, clip=CLIP, frozen=_DENSE_LAYERS),
    # Stock measures the experts' weights instead of their gradients. At the usual loss scale, the two are about equal.
    on_family(
        "moe-norm",
        "fused",
        proves="plain or fused",
        experts=2,
        clip=CLIP,
        config={"fp16": {"enabled": True, "initial_scale_power": 4}},
    ),
    *(
        on_family("model-parallel-norm", each, "pipeline", proves=each, pipeline=2, tied=True, clip=CLIP)
        for each in _WITHOUT_ZERO
    ),
    *(
        on_family("model-parallel-norm", each, "tensor", proves=each, tensor_parallel=2, clip=CLIP)
        for each in _WITHOUT_ZERO[1:]
    ),
    on_family("fp32-clip", "plain", "large", clip=CLIP),
    on_family("fp32-clip", "plain", "small", clip=10.0),
    Scenario("sparse-gradients", "plain", Case(clip=0.1), runner=_SPARSE, proves="plain"),
    Scenario("sparse-gradients", "unfused", Case(precision="fp16", clip=0.1), runner=_SPARSE, proves="unfused"),
]
