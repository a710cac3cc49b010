from .scenario import CLIP, on_family

_WITHOUT_ZERO = ("plain", "fused", "unfused")

SCENARIOS = [
    *(
        on_family("model-parallel-norm", each, "pipeline", proves=each, pipeline=2, tied=True, clip=CLIP)
        for each in _WITHOUT_ZERO
    ),
    *(
        on_family("model-parallel-norm", each, "tensor", proves=each, tensor_parallel=2, clip=CLIP)
        for each in _WITHOUT_ZERO[1:]
    ),
]
