"""Reads a live engine: which family its optimizer is of, and the facts for a plan."""

from __future__ import annotations

import sys
from typing import Any

from ..facts import Run
from . import parallel, seams
from .adapter import OptimizerAdapter
from .bf16 import Bf16Adapter
from .half import FusedAdapter, UnfusedAdapter
from .lazy import torch
from .plain import PlainAdapter
from .zero3 import Zero3Adapter
from .zero12 import Zero12Adapter

_ADAPTERS: dict[tuple[str, str], type[OptimizerAdapter]] = {
    seams.FUSED: FusedAdapter,
    seams.UNFUSED: UnfusedAdapter,
    seams.BF16: Bf16Adapter,
    seams.ZERO12: Zero12Adapter,
    seams.ZERO3: Zero3Adapter,
}
_PRECISIONS = {"torch.float16": "fp16", "torch.bfloat16": "bf16"}


def running_release() -> str:
    return str(sys.modules["deepspeed"].__version__)


def trains(engine: Any) -> bool:
    """False for an engine that only runs forward, such as a reference model under ZeRO-3."""
    return vars(engine).get("basic_optimizer") is not None


def adapter_for(engine: Any, optimizer: Any) -> OptimizerAdapter | None:
    """By exact type, because subclasses such as ZenFlow's replace the step. None if it is not covered."""
    if optimizer is engine.basic_optimizer:
        uses_apex = hasattr(type(engine), "amp_enabled") and engine.amp_enabled()
        return None if uses_apex else PlainAdapter(engine, optimizer)
    kind = _ADAPTERS.get((type(optimizer).__module__, type(optimizer).__name__))
    return kind(engine, optimizer) if kind else None


def describe(adapter: OptimizerAdapter) -> Run:
    """Needs only the engine's config and model, so it also works while the optimizer is being built."""
    engine = adapter.engine
    weights, accumulation = (_PRECISIONS.get(str(dtype), "fp32") for dtype in engine.get_data_types())
    autocast = hasattr(type(engine), "torch_autocast_enabled") and engine.torch_autocast_enabled()
    offload = engine.zero_offload_optimizer()
    name = type(engine.basic_optimizer).__name__.lower()
    return Run(
        release=running_release(),
        family=adapter.family,
        stage=int(engine.zero_optimization_stage()),
        precision=weights,
        dynamic_loss_scale=weights == "fp16" and bool(engine.dynamic_loss_scale()),
        accumulation_steps=engine.gradient_accumulation_steps(),
        accumulation_precision=accumulation,
        autocast=("fp16" if engine.torch_autocast_dtype() == torch.float16 else "bf16") if autocast else None,
        clipping=engine.gradient_clipping() > 0,
        offload=engine.zero_optimization() and offload is not None and offload.device != "none",
        overlap_comm=bool(engine.zero_overlap_comm()),
        contiguous_gradients=bool(engine.zero_contiguous_gradients()),
        reduce_scatter=bool(engine.zero_reduce_scatter()),
        predivide=engine.gradient_predivide_factor() != 1,
        optimizer="muon" if "muon" in name else name,
        pipeline=bool(engine.pipeline_parallelism),
        moe=bool(engine.has_moe_layers),
        tensor_parallel=parallel.tensor_parallel_size(engine) > 1,
        sequence_parallel=vars(engine).get("sequence_parallel_size", 1) > 1,
    )


def routers(engine: Any) -> list[Any]:
    return list(engine.gate_modules) if engine.has_moe_layers else []


def config_sets_clipping(engine: Any) -> bool:
    return "gradient_clipping" in engine._config._param_dict


def may_accumulate(engine: Any) -> bool:
    """The same on every rank, which a count of this step's backwards need not be."""
    return engine.gradient_accumulation_steps() > 1 or engine._is_gradient_accumulation_boundary is not None


def compiles_reduction(engine: Any) -> bool:
    """DeepCompile reduces gradients in its own kernels, past the methods that we wrap."""
    return hasattr(type(engine), "is_deepcompile_enabled") and bool(engine.is_deepcompile_enabled())


def forward_variables(launcher: Any, prefix: str) -> None:
    """The multi-node launcher hands only variables with a listed prefix to the other hosts."""
    if prefix not in launcher.EXPORT_ENVS:
        launcher.EXPORT_ENVS.append(prefix)
