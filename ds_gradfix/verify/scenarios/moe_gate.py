from .scenario import on_family

SCENARIOS = [
    on_family("moe-gate", "zero2", experts=2),
]
