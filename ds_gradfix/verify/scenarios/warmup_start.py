from .scenario import on_family

SCENARIOS = [
    on_family("warmup-start", "zero2", scheduler="WarmupLR", groups=2, proves="all groups"),
    on_family("warmup-start", "plain", "cosine", scheduler="WarmupCosineLR", groups=2, proves="later groups"),
]
