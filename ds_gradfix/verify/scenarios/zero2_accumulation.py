from .scenario import on_family

SCENARIOS = [
    on_family("zero2-accumulation", "zero2", accumulation=3),
    on_family("zero2-accumulation", "zero2", "repeated", accumulation=2, boundaries="repeated"),
]
