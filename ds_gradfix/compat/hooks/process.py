"""Hook points that belong to no engine. Their hooks run for every caller in the process, once DeepSpeed is imported.

A hook on torch or transformers must therefore act only on what DeepSpeed holds, and pass all else through.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from . import calls
from .call import Call
from .points import ENGINE, ZERO12, CallType, Owner, Target


class ProcessHook(NamedTuple):
    point: ProcessPoint[Any]
    function: Callable[[Any, Any], object]


@dataclass(frozen=True)
class ProcessPoint(Generic[CallType]):
    call: type[CallType]
    target: Target

    def on(self, function: Callable[[CallType, Any], object]) -> ProcessHook:
        """In place of an adapter, the hook gets the object whose method is called, or None for a function."""
        return ProcessHook(self, function)


_ZERO = "deepspeed.runtime.zero"
_OFFLOAD = Owner(f"{_ZERO}.parameter_offload", "DeepSpeedZeRoOffload")

TAKE_OPTIMIZER = ProcessPoint(calls.TakeOptimizer, ENGINE.method("_configure_optimizer"))
SPLIT_BY_DTYPE = ProcessPoint(calls.OfTensors, ZERO12.function("split_half_float_double"))
FLATTEN = ProcessPoint(Call, ZERO12.method("flatten_dense_tensors_aligned"))
HOOK_MODULES = ProcessPoint(calls.OfModel, _OFFLOAD.method("__init__"))
BEFORE_MODULE_BACKWARD = ProcessPoint(calls.FetchModule, _OFFLOAD.method("pre_sub_module_backward_function"))
AFTER_MODULE_BACKWARD = ProcessPoint(calls.FetchModule, _OFFLOAD.method("post_sub_module_backward_function"))
BLOCKING_GATHER = ProcessPoint(
    calls.OfTensors, Target(f"{_ZERO}.partition_parameters", "Init._allgather_params_coalesced")
)
_INIT = Owner(f"{_ZERO}.partition_parameters", "Init")
ZERO_INIT = ProcessPoint(Call, _INIT.method("__init__"))
FIRST_PARTITION = ProcessPoint(calls.OfParameter, _INIT.method("_zero_init_param"))
MODULE_BUILT = ProcessPoint(calls.OfModel, _INIT.method("_post_init_method"))
LOAD_MODULE = ProcessPoint(Call, ENGINE.method("load_module_state_dict"))
COMPILE = ProcessPoint(Call, ENGINE.method("compile", optional=True))
CONVERT_WEIGHTS = ProcessPoint(
    calls.ConvertWeights,
    Target("transformers.integrations.deepspeed", "_apply_weight_conversions_to_state_dict", optional=True),
)
RESET_PREFETCH = ProcessPoint(
    Call, Target(f"{_ZERO}.partitioned_param_coordinator", "PartitionedParameterCoordinator.reset_step")
)
CHECKPOINTING_ACCELERATOR = ProcessPoint(
    Call, Target("deepspeed.runtime.activation_checkpointing.checkpointing", "get_accelerator")
)
# torch makes one of these for each recomputation of a non-reentrant checkpoint. It exists from torch 2.1.
RECOMPUTE = ProcessPoint(Call, Target("torch.utils.checkpoint", "_recomputation_hook.__init__", optional=True))
