from .scenario import on_family

SCENARIOS = [
    on_family("offload-accumulation", "zero2-offload", accumulation=3),
    on_family("offload-accumulation", "zero2-offload", "unconfigured", accumulation=2, boundaries="unconfigured"),
    on_family("offload-accumulation", "zero2-offload", "last-unused", accumulation=2, unused="last_micro"),
]
