from .scenario import on_family

SCENARIOS = [
    on_family("moe-bucket-scale", "zero2", experts=2, zero={"reduce_bucket_size": 1000}),
]
