from .scenario import on_family

SCENARIOS = [
    on_family("moe-accumulation", "plain", experts=2, accumulation=3, boundaries="repeated"),
]
