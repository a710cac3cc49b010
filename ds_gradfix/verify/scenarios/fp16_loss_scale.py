from .scenario import on_family

SCENARIOS = [
    on_family("fp16-loss-scale", "fused", accumulation=2),
    on_family("fp16-loss-scale", "unfused", loss="outside"),
    on_family("fp16-loss-scale", "unfused", "pipeline", pipeline=2, accumulation=2),
]
