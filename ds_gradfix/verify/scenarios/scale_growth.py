from .scenario import on_family

SCENARIOS = [
    *(on_family("scale-growth", family, scale_window=1, steps=4) for family in ("fused", "unfused", "zero1")),
    on_family("scale-growth", "zero3", precision="fp16", scale_window=1, steps=4),
]
