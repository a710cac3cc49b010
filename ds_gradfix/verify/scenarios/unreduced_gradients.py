from .scenario import on_family

SCENARIOS = [
    on_family("unreduced-gradients", "zero1", accumulation=2, accumulation_dtype="fp32", proves="zero1"),
    on_family("unreduced-gradients", "bf16-optimizer", accumulation=2, proves="bf16"),
]
