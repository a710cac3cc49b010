from typing import Any

from .scenario import CLIP, FAMILIES, on_family

_DRIFTING: dict[str, Any] = {"optimizer": "momentum", "weight_decay": 0.1, "clip": CLIP}
_FROZEN_LATER = {"frozen_later": ("middle", "head"), **_DRIFTING}

SCENARIOS = [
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
]
