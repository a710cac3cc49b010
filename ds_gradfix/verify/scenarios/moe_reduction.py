from .scenario import on_family

SCENARIOS = [
    on_family("moe-reduction", "zero1", experts=2, zero={"contiguous_gradients": False}),
]
