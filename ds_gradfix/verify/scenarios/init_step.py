from typing import Any

from .scenario import on_family

_ADAM: dict[str, Any] = {"optimizer": "adam", "weight_decay": 0.1}

SCENARIOS = [
    *(on_family("init-step", each, proves="fp16 wrappers", **_ADAM) for each in ("fused", "unfused")),
    *(on_family("init-step", each, proves="partitioned", **_ADAM) for each in ("bf16-optimizer", "zero2", "zero3")),
]
