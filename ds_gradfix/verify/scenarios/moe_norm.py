from .scenario import CLIP, on_family

# With these frozen, the experts make up the norm.
_DENSE_LAYERS = ("stem", "early", "optional", "middle", "late", "head")

SCENARIOS = [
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
]
