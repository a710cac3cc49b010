"""What DeepSpeed is meant to do to a gradient between autograd and the optimizer."""

import sys

from ..run_info import Family, Role, Symptom
from ..step import Step
from ..utils.introspection import has_foreign_method, is_user_code, script_overrides
from ..utils.lazy import torch
from ..utils.types import Dtype, Tensor
from . import parallel
from .engine import Engine
from .optimizers.adapter import OptimizerAdapter

_DEEPSPEEDS_HOOKS = ("deepspeed.runtime.zero.", "deepspeed.runtime.bf16_optimizer", "deepspeed.utils.nvtx")


def share_of_a_rank(engine: Engine) -> float:
    """Gradients are averaged over the replicas, and summed over the ranks that share a sequence."""
    return parallel.sequence_parallel_size(engine) / parallel.data_parallel_size(engine)


def scale_is_left_to_script(adapter: OptimizerAdapter) -> bool:
    engine = adapter.engine
    # Most releases' ZeRO-3 averages over the sequence, and the loss of DeepSpeed's own Ulysses counts on that.
    is_ulysses = adapter.family is Family.ZERO3 and not parallel.script_gives_data_parallel_group(engine)
    allowed_for = is_ulysses or Role.SUM_OVER_SEQUENCE in adapter.roles_disabled
    return (allowed_for and parallel.sequence_parallel_size(engine) > 1) or not engine.raw.gradient_average


def dtypes(engine: Engine) -> set[Dtype]:
    """Returns the dtypes in which gradients are accumulated and sent."""
    found = {*engine.raw.get_data_types(), engine.raw.communication_data_type}
    if engine.is_enabled("torch_autocast_enabled"):
        found.add(engine.raw.torch_autocast_dtype())
    return found


def accumulates_in_fp32(adapter: OptimizerAdapter) -> bool:
    """With offload or without a buffer of DeepSpeed's, micro-batches are added in `.grad` whatever the config says."""
    raw = adapter.engine.raw
    is_named = bool(adapter.engine.section("data_types").get("grad_accum_dtype"))
    is_offloaded = getattr(raw.zero_offload_optimizer(), "device", "none") != "none"
    has_buffer = adapter.family is Family.BF16 or (is_named and adapter.partitioned and not is_offloaded)
    return has_buffer and raw.get_data_types()[1] == torch.float32


def reduces_in_fp32(adapter: OptimizerAdapter) -> bool:
    engine = adapter.engine
    is_configured = engine.raw.communication_data_type == torch.float32
    return adapter.widens_reduction or (is_configured and not engine.is_enabled("torch_autocast_enabled"))


def smallest_scale(adapter: OptimizerAdapter, step: Step) -> float:
    """Returns the smallest factor that gradients carry in fp16. fp16 master weights get them unscaled and clipped."""
    if any(master.dtype == torch.float16 for master in adapter.masters()):
        norm = step.norms()[0]
        return min(step.loss_scale, 1.0 if norm is None or step.norm_is_bad else step.clip_factor(norm))
    return step.loss_scale / max(1.0, adapter.engine.raw.gradient_predivide_factor())


def suspect_factors(adapter: OptimizerAdapter, step: Step) -> list[tuple[str, float, Symptom]]:
    """Lists the factors by which a gradient is likely to be off, each with its name and symptom."""
    engine = adapter.engine
    return [
        ("the accumulation count", engine.accumulation_steps, Symptom.ACCUMULATION_COUNT),
        ("the loss scale", step.loss_scale, Symptom.LOSS_SCALE),
        ("the sequence-parallel size", parallel.sequence_parallel_size(engine), Symptom.SCALE),
        ("the number of ranks", parallel.data_parallel_size(engine), Symptom.SCALE),
        ("the predivide factor", engine.raw.gradient_predivide_factor(), Symptom.SCALE),
        ("the accumulation count, squared", engine.accumulation_steps**2, Symptom.ACCUMULATION_COUNT),
    ]


def has_own_way_to_optimizer(adapter: OptimizerAdapter) -> bool:
    """A script that wraps the reduction or DeepSpeed's step may change the gradients there."""
    raw = adapter.engine.raw
    instructions = getattr(raw, "_INSTRUCTION_MAP", {}).values()
    is_reduction_wrapped = script_overrides(raw, "allreduce_gradients", "buffered_allreduce_fallback")
    return is_reduction_wrapped or _wraps_step(adapter) or any(map(is_user_code, instructions))


def _wraps_step(adapter: OptimizerAdapter) -> bool:
    is_wrapper_wrapped = adapter.has_wrapper and script_overrides(adapter.wrapper, "step")
    return is_wrapper_wrapped or script_overrides(adapter.engine.raw, "_take_model_step")


def runs_script_after_update(adapter: OptimizerAdapter) -> bool:
    """Says whether the script can write to the weights between their update and the end of DeepSpeed's step."""
    step = getattr(adapter.engine.scheduler, "step", None)
    return _wraps_step(adapter) or (step is not None and is_user_code(step, "accelerate", "transformers"))


def may_be_scripts_doing(adapter: OptimizerAdapter) -> bool:
    """Says whether the script has replaced any method of the engine or the optimizers, or the optimizer's formula."""
    module = vars(sys.modules[type(adapter.inner).__module__])
    formulas = (module[name] for name in ("sgd", "adam", "adamw") if name in module)
    owners = adapter.engine.raw, adapter.wrapper, adapter.inner
    return any(map(has_foreign_method, owners)) or any(map(is_user_code, formulas))


def leaves_gradients_open(adapter: OptimizerAdapter) -> bool:
    """Below ZeRO-2, the sum stays in `.grad`, where any of autograd's callbacks can write to it unseen."""
    return not adapter.engine.raw.zero_optimization_partition_gradients()


def is_quantised(engine: Engine) -> bool:
    return bool(engine.raw.zero_quantized_gradients())


def is_compiled(engine: Engine) -> bool:
    """If the reduction or the backward is compiled, gradient hooks are traced or never run."""
    return engine.compiles_reduction or bool(vars(engine.raw).get("_is_compiled_autograd_enabled"))


def has_other_reductions(engine: Engine) -> bool:
    """AutoTP and AutoEP reduce some gradients by themselves."""
    own = vars(engine.raw)
    folded = getattr(own.get("_autoep_folding_spec"), "tp_size", 1) > 1
    return folded or bool(own.get("_replicated_kv_reducers") or own.get("_autoep_dw_stagings"))


def has_hook_after_accumulation(param: Tensor) -> bool:
    """The hooks by which DeepSpeed reduces do not count."""
    hooks = getattr(param, "_post_accumulate_grad_hooks", None) or {}
    return not all(str(getattr(hook, "__module__", "")).startswith(_DEEPSPEEDS_HOOKS) for hook in hooks.values())


def shape_orthogonalised(param: Tensor) -> tuple[int, ...]:
    """Returns () for a parameter that Muon leaves to Adam."""
    return tuple(getattr(param, "ds_shape", param.shape)) if getattr(param, "use_muon", False) else ()
