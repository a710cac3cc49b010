from .scenario import on_family

SCENARIOS = [
    on_family(
        "zero3-predivide",
        "zero3",
        zero={"reduce_scatter": False, "reduce_bucket_size": 16},
        config={"gradient_predivide_factor": 3.0},
    ),
]
