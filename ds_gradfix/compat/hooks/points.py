"""The hook points, which are the methods and functions of DeepSpeed's that patches and callbacks can wrap."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, overload

from . import calls, loop_calls
from .call import Call

if TYPE_CHECKING:
    import typing_extensions

    from ..optimizers.adapter import OptimizerAdapter
    from ..optimizers.bf16 import Bf16Adapter
    from ..optimizers.half import HalfAdapter
    from ..optimizers.plain import PlainAdapter
    from ..optimizers.zero import ZeroAdapter
    from ..optimizers.zero3 import Zero3Adapter
    from ..optimizers.zero12 import Zero12Adapter

    Adapter = typing_extensions.TypeVar("Adapter", bound=OptimizerAdapter, default=OptimizerAdapter)
else:
    Adapter = TypeVar("Adapter")

CallType = TypeVar("CallType", bound=Call)
Narrower = TypeVar("Narrower", bound="OptimizerAdapter")


class Target(NamedTuple):
    module: str
    path: str  # This is "Class.method", or the name under which the module calls a function.
    optional: bool = False  # Some supported releases lack it.

    @property
    def is_method(self) -> bool:
        return "." in self.path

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

    def private(self, name: str) -> Target:
        """A method whose name begins with two underscores. The next release may well rename it."""
        return self.method(f"_{self.name}__{name}", optional=True)

    def function(self, name: str, optional: bool = False) -> Target:
        return Target(self.module, name, optional)


ENGINE = Owner("deepspeed.runtime.engine", "DeepSpeedEngine")
PIPELINE = Owner("deepspeed.runtime.pipe.engine", "PipelineEngine")
FUSED = Owner("deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer")
UNFUSED = Owner("deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer")
BF16 = Owner("deepspeed.runtime.bf16_optimizer", "BF16_Optimizer")
ZERO12 = Owner("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer")
ZERO3 = Owner("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3")
COORDINATOR = Owner("deepspeed.runtime.zero.partitioned_param_coordinator", "PartitionedParameterCoordinator")
GATE = Owner("deepspeed.moe.sharded_moe", "TopKGate")
CONFIG = Owner("deepspeed.runtime.config", "DeepSpeedConfig")

_SCALING = (FUSED, UNFUSED, ZERO12, ZERO3)
_WRAPPERS = (*_SCALING, BF16)


def _each(owners: tuple[Owner, ...], method: str, optional: bool = False) -> tuple[Target, ...]:
    return tuple(owner.method(method, optional) for owner in owners)


class Hook(NamedTuple):
    point: HookPoint[Any, Any]
    function: Callable[[Any, Any], object]
    only: type[object]  # The hook runs only for adapters of this class.


Hooks = Sequence[Hook]


class HookPoint(Generic[CallType, Adapter]):
    """A set of methods that share their hooks. Its type names the call and the adapter that those hooks are given.

    Hooks on a function of DeepSpeed's, as opposed to a method, run only during an optimizer step. A hook point without
    a target wraps nothing, and the runtime, the adapter or an integration runs its hooks.
    """

    def __init__(self, call: type[CallType], *targets: Target, on_demand: bool = False) -> None:
        self.call, self.targets = call, targets
        # Even an idle wrapper shows in the iteration time. These targets are wrapped only once they have a hook.
        self.on_demand = on_demand

    @overload
    def on(self, function: Callable[[CallType, Adapter], object]) -> Hook: ...

    @overload
    def on(self, function: Callable[[CallType, Narrower], object], only: type[Narrower]) -> Hook: ...

    def on(self, function: Callable[[CallType, Any], object], only: type[object] = object) -> Hook:
        """With `only`, engines of other families do not get the hook."""
        return Hook(self, function, only)


# Building. The runtime itself wraps the first four. Of these, only OPTIMIZER_INIT takes hooks.
ENGINE_INIT = HookPoint(Call, *_each((ENGINE, PIPELINE), "__init__"))
MAKE_OPTIMIZER = HookPoint(Call, ENGINE.method("_configure_optimizer"))
MAKE_SCHEDULER = HookPoint(Call, ENGINE.method("_configure_lr_scheduler"))
OPTIMIZER_INIT = HookPoint(calls.Build, *_each(_WRAPPERS, "__init__"))
INIT_STATES = HookPoint(
    Call, *_each(_SCALING, "initialize_optimizer_states"), BF16.method("initialize_optimizer_states", True)
)
BUILT = HookPoint(Call)  # The runtime runs this once the engine's __init__ has returned.
RELOAD_STATES: HookPoint[Call, Zero3Adapter] = HookPoint(Call, ZERO3.method("reload_states", optional=True))
SAVE_CHECKPOINT = HookPoint(calls.Save, ENGINE.method("save_checkpoint"))
LOAD_CHECKPOINT = HookPoint(calls.Load, ENGINE.method("load_checkpoint"))

# The runtime turns config switches off here. There is no engine yet, so it takes no hooks.
PARSE_CONFIG = HookPoint(Call, CONFIG.method("_initialize_params"))

# safe_set_full_fp32_param, safe_set_full_grad and their like end in these. The runtime notes the parameter.
SET_MASTER_WEIGHT = HookPoint(
    Call,
    Target("deepspeed.utils.mixed_precision_linkage", "set_full_hp_param"),
    ZERO3.method("set_full_hp_param"),
    ZERO3.method("set_local_hp_param", optional=True),
    Target("deepspeed.utils.mixed_precision_linkage", "set_full_hp_grad", optional=True),
)

# The runtime notes what a script writes between these, where the weights are quantized. They take no hooks.
_GATHERED = Owner("deepspeed.runtime.zero.partition_parameters", "GatheredParameters")
GATHER_FOR_SCRIPT = HookPoint(Call, _GATHERED.method("__enter__"), _GATHERED.method("__exit__"), on_demand=True)

# A framework's loop. The integrations run these, and they wrap no code of DeepSpeed's.
PREPARED = HookPoint(Call)
MICRO_BATCH = HookPoint(Call)
LOOP_ZERO_GRAD = HookPoint(Call)  # Under DeepSpeed, the zero_grad of accelerate's optimizer does nothing by itself.
LOOP_BACKWARD = HookPoint(Call)  # This is accelerator.backward(), which calls the engine's backward() and step().
LOOP_STEP = HookPoint(Call)  # This is the step() of accelerate's optimizer, which does nothing by itself either.
LOOP_END = HookPoint(Call)

# Forward and backward.
FORWARD = HookPoint(calls.Forward, ENGINE.method("forward"))
ROUTE = HookPoint(calls.Route, GATE.method("forward"))
SCALE_LOSS = HookPoint(Call, ENGINE.method("scale", optional=True))
BACKWARD = HookPoint(calls.Backward, ENGINE.method("backward"))
OUTPUT_GRADIENT = HookPoint(calls.OutputGradient, ENGINE.method("_backward_prologue_per_tensor", optional=True))
ADD_TO_FP32_SUM: HookPoint[calls.OfParameter, Bf16Adapter] = HookPoint(
    calls.OfParameter, BF16.method("accumulate_hp_grads_and_remove_lp", optional=True), on_demand=True
)
BACKWARD_PROLOGUE = HookPoint(Call, ENGINE.method("_backward_prologue", optional=True), on_demand=True)
BACKWARD_EPILOGUE = HookPoint(Call, ENGINE.method("_backward_epilogue", optional=True))

# ZeRO-3's gathers.
FETCH_MODULE: HookPoint[calls.Fetch, Zero3Adapter] = HookPoint(
    calls.Fetch, COORDINATOR.method("fetch_sub_module"), on_demand=True
)
_OFFLOAD = Owner("deepspeed.runtime.zero.parameter_offload", "DeepSpeedZeRoOffload")
PREPARE_MODULE = HookPoint(  # It fetches, and is the last of DeepSpeed's code before the module computes.
    Call, *(_OFFLOAD.method(f"pre_sub_module_{each}_function") for each in ("forward", "backward")), on_demand=True
)
RELEASE_MODULE: HookPoint[calls.FetchModule, Zero3Adapter] = HookPoint(
    calls.FetchModule, COORDINATOR.method("release_sub_module"), on_demand=True
)
GATHER_WEIGHTS: HookPoint[calls.GatherWeights, Zero3Adapter] = HookPoint(
    calls.GatherWeights, COORDINATOR.private("all_gather_params"), on_demand=True
)
RESET_TRACE: HookPoint[calls.OfCoordinator, Zero3Adapter] = HookPoint(
    calls.OfCoordinator, COORDINATOR.method("reset_step"), on_demand=True
)

# Reduction.
NO_SYNC = HookPoint(Call, ENGINE.method("no_sync", optional=True))
REDUCE = HookPoint(Call, ENGINE.method("allreduce_gradients"))
ALLREDUCE = HookPoint(calls.Allreduce, ENGINE.method("buffered_allreduce_fallback"))
ALLREDUCE_EXPERTS = HookPoint(calls.AllreduceExperts, ENGINE.method("_reduce_expert_gradients"))
GRADIENT_TO_REDUCE: HookPoint[calls.OfParameter, Zero12Adapter] = HookPoint(
    calls.OfParameter, ZERO12.method("get_gradient_for_reduction"), on_demand=True
)
ADD_TO_BUCKET: HookPoint[calls.OfParameter, Zero12Adapter] = HookPoint(
    calls.OfParameter, ZERO12.method("reduce_independent_p_g_buckets_and_remove_grads"), on_demand=True
)
REDUCE_BUCKET: HookPoint[calls.ReduceBucket, Zero12Adapter] = HookPoint(
    calls.ReduceBucket, ZERO12.method("reduce_ipg_grads")
)
REPORT_BUCKET: HookPoint[calls.ReportBucket, Zero12Adapter] = HookPoint(
    calls.ReportBucket, ZERO12.method("report_ipg_memory_usage", optional=True), on_demand=True
)
REDUCE_SLICES: HookPoint[calls.ReduceSlices, Zero12Adapter] = HookPoint(
    calls.ReduceSlices,
    ZERO12.method("allreduce_and_scatter", optional=True),
    ZERO12.method("allreduce_no_retain"),
    on_demand=True,
)
KEEP_PARTITION: HookPoint[calls.OfParameter, Zero12Adapter] = HookPoint(
    calls.OfParameter, ZERO12.method("copy_grads_in_partition"), on_demand=True
)
REDUCE_EPILOGUE: HookPoint[Call, Zero12Adapter] = HookPoint(
    Call, ZERO12.method("independent_gradient_partition_epilogue"), on_demand=True
)
CUT_PARTITION: HookPoint[calls.CutPartition, Zero12Adapter] = HookPoint(
    calls.CutPartition, ZERO12.method("get_flat_partition"), on_demand=True
)
ZERO3_ADD_TO_BUCKET: HookPoint[calls.OfParameter, Zero3Adapter] = HookPoint(
    calls.OfParameter, ZERO3.method("reduce_independent_p_g_buckets_and_remove_grads"), on_demand=True
)
ZERO3_REDUCE_BUCKET: HookPoint[calls.ReduceZero3Bucket, Zero3Adapter] = HookPoint(
    calls.ReduceZero3Bucket, ZERO3.private("reduce_and_partition_ipg_grads")
)
PARTITION_GRADS: HookPoint[calls.Partition, Zero3Adapter] = HookPoint(calls.Partition, ZERO3.method("partition_grads"))
SET_GRADIENT: HookPoint[calls.SetGradient, Zero3Adapter] = HookPoint(
    calls.SetGradient, ZERO3.method("set_local_grad_for_param", True), ZERO3.method("set_fp32_grad_for_param", True)
)
GET_GRADIENT: HookPoint[calls.OfParameter, Zero3Adapter] = HookPoint(
    calls.OfParameter, ZERO3.method("get_fp32_grad_for_param"), ZERO3.method("get_local_fp32_grad_for_param", True)
)
# Releases orthogonalise for Muon in these methods, and in that of CUT_PARTITION.
MUON_UPDATE = HookPoint(
    Call,
    ZERO3.method("_apply_distributed_muon_update", optional=True),
    ZERO3.method("_apply_muon_to_accumulated_grads", optional=True),
    *_each((ZERO12, ZERO3), "_apply_muon_updates_cpu_offload", optional=True),
)

# The step, outermost first.
ENGINE_STEP = HookPoint(Call, ENGINE.method("step"))  # Unless it is at a boundary, it only counts a micro-batch.
MODEL_STEP = HookPoint(Call, ENGINE.method("_take_model_step"))
OPTIMIZER_STEP = HookPoint(Call, *_each(_WRAPPERS, "step"))
OVERFLOW_SCAN: HookPoint[calls.Scan, ZeroAdapter] = HookPoint(calls.Scan, *_each((ZERO12, ZERO3), "has_overflow"))
UPDATE_SCALE = HookPoint(calls.ScaleUpdate, *_each(_SCALING, "_update_scale"))
ZERO_NORM: HookPoint[Call, ZeroAdapter] = HookPoint(
    Call, ZERO12.method("scaled_global_norm"), ZERO3.method("_get_norm_groups")
)
ZERO_GROUP_NORM: HookPoint[Call, ZeroAdapter] = HookPoint(
    Call,
    *_each((ZERO12, ZERO3), "get_grad_norm_direct"),
    *_each((ZERO12, ZERO3), "complete_grad_norm_calculation_for_cpu_offload"),
)
ZERO3_TOTAL_NORM: HookPoint[calls.CombineNorms, Zero3Adapter] = HookPoint(
    calls.CombineNorms, ZERO3.function("get_global_norm", optional=True)
)
HALF_NORM: HookPoint[calls.CombineNorms, HalfAdapter] = HookPoint(
    calls.CombineNorms, FUSED.function("get_global_norm"), UNFUSED.function("get_global_norm")
)
BF16_DENSE_NORM: HookPoint[Call, Bf16Adapter] = HookPoint(Call, BF16.function("get_global_norm_of_tensors"))
BF16_MOE_NORM: HookPoint[Call, Bf16Adapter] = HookPoint(Call, BF16.function("get_norm_with_moe_layers", optional=True))
PLAIN_CLIP: HookPoint[calls.Clip, PlainAdapter] = HookPoint(calls.Clip, ENGINE.function("clip_grad_norm_"))
# This is the step of the user's own optimizer. It is wrapped on the instance, and only during the engine's step.
INNER_STEP = HookPoint(calls.InnerStep)
READ_NORM = HookPoint(Call, ENGINE.method("get_global_grad_norm"), on_demand=True)
ZERO_GRAD = HookPoint(loop_calls.ZeroGrad, *_each((ENGINE, *_SCALING), "zero_grad"), BF16.method("zero_grad", True))
DROP_SUMS = HookPoint(Call)  # The adapter runs this when it throws the step's gradients away.

# No engine owns these. The hooks of every engine run for each call, and must pass on what is not about theirs.
TORCH_ZERO_GRAD = HookPoint(
    loop_calls.TorchZeroGrad,
    Target("torch.nn.modules.module", "Module.zero_grad"),
    Target("torch.optim.optimizer", "Optimizer.zero_grad"),
    Target("deepspeed.ops.adam.fused_adam", "FusedAdam.zero_grad"),
    Target("deepspeed.ops.lion.fused_lion", "FusedLion.zero_grad", optional=True),
    on_demand=True,
)
SCRIPT_CLIP = HookPoint(  # An integration also runs it for accelerator.clip_grad_norm_().
    loop_calls.ScriptClip,
    Target("torch.nn.utils.clip_grad", "clip_grad_norm_"),
    Target("torch.nn.utils.clip_grad", "clip_grad_value_"),
    on_demand=True,
)
_OPTIMIZER = Owner("torch.optim.optimizer", "Optimizer")
COPY_STATE = HookPoint(loop_calls.OfOptimizer, _OPTIMIZER.method("state_dict"), on_demand=True)
# Every load_state_dict ends in this, also that of bitsandbytes, which does not call torch's.
REPLACE_STATE = HookPoint(loop_calls.OfOptimizer, _OPTIMIZER.method("__setstate__"), on_demand=True)
_FRAGMENTS = "deepspeed.utils.tensor_fragment"
GET_FULL_GRADIENT = HookPoint(loop_calls.FullGradient, Target(_FRAGMENTS, "safe_get_full_grad"))
SET_FULL_GRADIENT = HookPoint(loop_calls.NewFullGradient, Target(_FRAGMENTS, "safe_set_full_grad", optional=True))
OF_NO_ENGINE = (TORCH_ZERO_GRAD, SCRIPT_CLIP, COPY_STATE, REPLACE_STATE, GET_FULL_GRADIENT, SET_FULL_GRADIENT)

HOOK_POINTS: dict[str, HookPoint[Any, Any]] = {
    name: point for name, point in globals().items() if isinstance(point, HookPoint)
}
