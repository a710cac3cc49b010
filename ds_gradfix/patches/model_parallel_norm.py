"""Without ZeRO, the norm misses all pipeline stages but the first, or counts replicated parameters several times."""

from ..run_info import Family, Role, Symptom
from . import _whole_norm
from .patch import Affected, Patch

PATCH = Patch(
    name="model-parallel-norm",
    summary="The gradient norm misses later pipeline stages or counts a parameter twice, and so does clipping.",
    affects=(
        Affected(
            _whole_norm.RELEASES_THAT_CLIP,
            "a pipeline in fp32 without ZeRO",
            lambda run: run.family is Family.PLAIN and run.pipeline,
            _whole_norm.HOOKS,
            name="plain",
        ),
        Affected(
            (">=0.12.3,<=0.20.3",),
            "a pipeline or tensor parallelism under FP16_UnfusedOptimizer",
            lambda run: run.family is Family.UNFUSED and (run.pipeline or run.tensor_parallel),
            _whole_norm.HOOKS,
            name="unfused",
        ),
        Affected(
            (">=0.12.3,<=0.14.1",),
            "a pipeline or tensor parallelism under FP16_Optimizer",
            lambda run: run.family is Family.FUSED and (run.pipeline or run.tensor_parallel),
            _whole_norm.HOOKS,
            name="fused",
        ),
    ),
    provides=(Role.WHOLE_NORM,),
    symptoms=(Symptom.NORM, Symptom.SCALE),
)
