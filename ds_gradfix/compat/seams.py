"""The places in DeepSpeed at which a hook can stand."""

from __future__ import annotations

import importlib
from enum import Enum
from typing import NamedTuple


class Target(NamedTuple):
    module: str
    path: str  # "Class.method", or the name under which the module calls a function
    optional: bool = False  # some supported releases lack it

    def exists(self) -> bool:
        found: object = importlib.import_module(self.module)
        for name in self.path.split("."):
            found = getattr(found, name, None)
        return found is not None


class Owner(NamedTuple):
    module: str
    name: str

    def method(self, name: str, optional: bool = False) -> Target:
        return Target(self.module, f"{self.name}.{name}", optional)

    def function(self, name: str, optional: bool = False) -> Target:
        return Target(self.module, name, optional)


ENGINE = Owner("deepspeed.runtime.engine", "DeepSpeedEngine")
PIPELINE = Owner("deepspeed.runtime.pipe.engine", "PipelineEngine")
FUSED = Owner("deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer")
UNFUSED = Owner("deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer")
BF16 = Owner("deepspeed.runtime.bf16_optimizer", "BF16_Optimizer")
ZERO12 = Owner("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer")
ZERO3 = Owner("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3")
GATE = Owner("deepspeed.moe.sharded_moe", "TopKGate")

_SCALING = (FUSED, UNFUSED, ZERO12, ZERO3)
_WRAPPERS = (*_SCALING, BF16)


def _each(owners: tuple[Owner, ...], method: str, optional: bool = False) -> tuple[Target, ...]:
    return tuple(owner.method(method, optional) for owner in owners)


class Seam(Enum):
    """Each value lists the methods behind the seam. A function's hooks run only during an optimizer step."""

    # Building. The runtime plans at the first two, so only hooks on the optimizer's __init__ can run there.
    ENGINE_INIT = _each((ENGINE, PIPELINE), "__init__")
    OPTIMIZER_INIT = _each(_WRAPPERS, "__init__")
    INIT_STATES = (*_each(_SCALING, "initialize_optimizer_states"), BF16.method("initialize_optimizer_states", True))
    SAVE_CHECKPOINT = (ENGINE.method("save_checkpoint"),)
    LOAD_CHECKPOINT = (ENGINE.method("load_checkpoint"),)

    # Forward and backward.
    FORWARD = (ENGINE.method("forward"),)
    ROUTE = (GATE.method("forward"),)
    BACKWARD = (ENGINE.method("backward"),)
    SCALE_LOSS = (ENGINE.method("scale", optional=True),)
    OUTPUT_GRADIENT = (ENGINE.method("_backward_prologue_per_tensor", optional=True),)
    BACKWARD_EPILOGUE = (ENGINE.method("_backward_epilogue", optional=True),)
    ADD_TO_FP32_SUM = (BF16.method("accumulate_hp_grads_and_remove_lp", optional=True),)
    ZERO_GRAD = _each((ENGINE, ZERO12, ZERO3), "zero_grad")

    # Reduction.
    REDUCE = (ENGINE.method("allreduce_gradients"),)
    ALLREDUCE = (ENGINE.method("buffered_allreduce_fallback"),)
    ALLREDUCE_EXPERTS = (ENGINE.method("_reduce_expert_gradients"),)
    GRADIENT_TO_REDUCE = (ZERO12.method("get_gradient_for_reduction"),)
    ADD_TO_BUCKET = (ZERO12.method("reduce_independent_p_g_buckets_and_remove_grads"),)
    REDUCE_BUCKET = (ZERO12.method("reduce_ipg_grads"),)
    REDUCE_SLICES = (ZERO12.method("allreduce_and_scatter", optional=True), ZERO12.method("allreduce_no_retain"))
    KEEP_PARTITION = (ZERO12.method("copy_grads_in_partition"),)
    REDUCE_EPILOGUE = (ZERO12.method("independent_gradient_partition_epilogue"),)
    CUT_PARTITION = (ZERO12.method("get_flat_partition"),)
    ZERO3_ADD_TO_BUCKET = (ZERO3.method("reduce_independent_p_g_buckets_and_remove_grads"),)
    PARTITION_GRADS = (ZERO3.method("partition_grads"),)

    # The step, outermost first.
    MODEL_STEP = (ENGINE.method("_take_model_step"),)
    OPTIMIZER_STEP = _each(_WRAPPERS, "step")
    OVERFLOW_SCAN = _each((ZERO12, ZERO3), "has_overflow")
    UPDATE_SCALE = _each(_SCALING, "_update_scale")
    ZERO_NORM = (ZERO12.method("scaled_global_norm"), ZERO3.method("_get_norm_groups"))
    ZERO_GROUP_NORM = (
        *_each((ZERO12, ZERO3), "get_grad_norm_direct"),
        *_each((ZERO12, ZERO3), "complete_grad_norm_calculation_for_cpu_offload"),
    )
    ZERO3_TOTAL_NORM = (ZERO3.function("get_global_norm", optional=True),)
    HALF_NORM = (FUSED.function("get_global_norm"), UNFUSED.function("get_global_norm"))
    BF16_DENSE_NORM = (BF16.function("get_global_norm_of_tensors"),)
    BF16_MOE_NORM = (BF16.function("get_norm_with_moe_layers", optional=True),)
    PLAIN_CLIP = (ENGINE.function("clip_grad_norm_"),)
    INNER_STEP = ()  # the user's own optimizer; wrapped on the instance, during a step

    __hash__ = object.__hash__  # Enum's own is written in Python, and this is looked up per parameter


# These run for every parameter in every backward, where even an idle wrapper shows in the iteration time.
# So each is wrapped only once an engine has a hook for it.
PER_PARAMETER = (
    Seam.ADD_TO_FP32_SUM,
    Seam.GRADIENT_TO_REDUCE,
    Seam.ADD_TO_BUCKET,
    Seam.KEEP_PARTITION,
    Seam.ZERO3_ADD_TO_BUCKET,
)
