"""Hook points that belong to no engine. Their hooks run for every caller in the process, once DeepSpeed is imported.

A hook on torch or transformers must therefore act only on what DeepSpeed holds, and pass all else through.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from . import calls, process_calls
from .call import Call
from .points import COORDINATOR, ENGINE, GATE, ZERO12, CallType, Owner, Target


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
_PARTITIONING = f"{_ZERO}.partition_parameters"
_OFFLOAD = Owner(f"{_ZERO}.parameter_offload", "DeepSpeedZeRoOffload")
_INIT = Owner(_PARTITIONING, "Init")

# Building a model under zero.Init, and loading its weights.
ZERO_INIT = ProcessPoint(Call, _INIT.method("__init__"))
WRAP_CONSTRUCTOR = ProcessPoint(process_calls.WrapConstructor, _INIT.function("zero_wrapper_for_fp_tensor_constructor"))
MODULE_BUILT = ProcessPoint(calls.OfModel, _INIT.method("_post_init_method"))
FIRST_PARTITION = ProcessPoint(calls.OfParameter, _INIT.method("_zero_init_param"))
LOAD_MODULE = ProcessPoint(Call, ENGINE.method("load_module_state_dict"))
CONVERT_WEIGHTS = ProcessPoint(
    process_calls.ConvertWeights,
    Target("transformers.integrations.deepspeed", "_apply_weight_conversions_to_state_dict", optional=True),
)

# Building an engine. PLACE_MODEL casts the model, and moves it to the device.
BUILD_ENGINE = ProcessPoint(Call, ENGINE.method("__init__"))
PLACE_MODEL = ProcessPoint(process_calls.PlaceModel, ENGINE.method("_configure_distributed_model"))
TAKE_OPTIMIZER = ProcessPoint(process_calls.TakeOptimizer, ENGINE.method("_configure_optimizer"))
BUILD_WARMUP = ProcessPoint(process_calls.BuildWarmup, Target("deepspeed.runtime.lr_schedules", "WarmupLR.__init__"))
FLATTEN = ProcessPoint(Call, ZERO12.method("flatten_dense_tensors_aligned"))
COMPILE = ProcessPoint(Call, ENGINE.method("compile", optional=True))

# ZeRO-1/2 sorts the gradients that it reduces by their dtype.
SPLIT_BY_DTYPE = ProcessPoint(process_calls.OfTensors, ZERO12.function("split_half_float_double"))

# ZeRO-3's hooks on the modules, and its gathers.
HOOK_MODULES = ProcessPoint(calls.OfModel, _OFFLOAD.method("__init__"))
REGISTER_MODULE = ProcessPoint(calls.OfModel, _OFFLOAD.method("_register_deepspeed_module", optional=True))
BEFORE_MODULE_BACKWARD = ProcessPoint(calls.FetchModule, _OFFLOAD.method("pre_sub_module_backward_function"))
AFTER_MODULE_BACKWARD = ProcessPoint(calls.FetchModule, _OFFLOAD.method("post_sub_module_backward_function"))
ENTER_GATHER = ProcessPoint(Call, Target(_PARTITIONING, "GatheredParameters.__enter__"))
BLOCKING_GATHER = ProcessPoint(process_calls.OfTensors, _INIT.method("_allgather_params_coalesced"))
RESET_PREFETCH = ProcessPoint(Call, COORDINATOR.method("reset_step"))

# Saves.
_ACCELERATOR = Owner("accelerate.accelerator", "Accelerator")
WRITE_CHECKPOINT = ProcessPoint(Call, ENGINE.method("save_checkpoint"))
SAVE_16BIT_MODEL = ProcessPoint(Call, ENGINE.method("save_16bit_model"))
CONSOLIDATE = ProcessPoint(Call, ENGINE.method("_zero3_consolidated_16bit_state_dict"))
TORCH_SAVE = ProcessPoint(process_calls.TorchSave, Target("torch", "save"))
# Libraries bind save_file when they are imported. It calls one of these, by its version, before it opens the file.
SAFETENSORS_SAVE = tuple(
    ProcessPoint(process_calls.Write, Target("safetensors.torch", name, optional=True))
    for name in ("_flatten", "_flatten_as_ptr")
)
SAVE_PRETRAINED: tuple[ProcessPoint[Any], ...] = (
    ProcessPoint(
        process_calls.SavePretrained, Target(process_calls.SavePretrained.library, "PreTrainedModel.save_pretrained")
    ),
    ProcessPoint(process_calls.SaveAdapter, Target(process_calls.SaveAdapter.library, "PeftModel.save_pretrained")),
)
TRAINER_SAVE_MODEL = ProcessPoint(process_calls.TrainerSave, Target("transformers.trainer", "Trainer.save_model"))
ACCELERATE_SAVE = ProcessPoint(process_calls.Write, _ACCELERATOR.method("save"))
ACCELERATE_SAVE_MODEL = ProcessPoint(process_calls.OfSavedModel, _ACCELERATOR.method("save_model"))
ACCELERATE_SAVE_STATE = ProcessPoint(Call, _ACCELERATOR.method("save_state"))

# Experts and sequence parallelism.
TOP_K_GATING = ProcessPoint(process_calls.TopKGating, GATE.function("topkgating"))
EXCHANGE_SEQUENCE = ProcessPoint(
    process_calls.ExchangeSequence, Target("deepspeed.sequence.layer", "single_all_to_all")
)
# These are static methods of autograd functions, so their hooks get autograd's context.
_TILED = "deepspeed.runtime.sequence_parallel.ulysses_sp"
TILED_LOSS_FORWARD = ProcessPoint(
    process_calls.TiledLoss, Target(_TILED, "TiledFusedLogitsLoss.forward", optional=True)
)
TILED_LOSS_BACKWARD = ProcessPoint(calls.OutputGradient, Target(_TILED, "TiledFusedLogitsLoss.backward", optional=True))
TILED_MLP_BACKWARD = ProcessPoint(calls.OutputGradient, Target(_TILED, "TiledMLP.backward"))
TILED_COMPUTE_FORWARD = ProcessPoint(process_calls.TiledCompute, Target(_TILED, "SequenceTiledCompute.forward"))
TILED_LOGITS_FORWARD = ProcessPoint(process_calls.TiledLogits, Target(_TILED, "TiledLoss.forward", optional=True))
TILED_COMPUTE_BACKWARD = ProcessPoint(calls.OutputGradient, Target(_TILED, "SequenceTiledCompute.backward"))

# Activation checkpointing.
CHECKPOINTING_ACCELERATOR = ProcessPoint(
    Call, Target("deepspeed.runtime.activation_checkpointing.checkpointing", "get_accelerator")
)
# torch makes one of these for each recomputation of a non-reentrant checkpoint. It exists from torch 2.1.
RECOMPUTE = ProcessPoint(Call, Target("torch.utils.checkpoint", "_recomputation_hook.__init__", optional=True))
