from .scenario import on_family

SCENARIOS = [
    on_family("moe-scale", "plain", experts=2, proves="without zero"),
    on_family("moe-scale", "zero2", experts=2, ranks=4, proves="zero"),
]
