"""Chooses the adapter for a live engine, and reads the facts that a plan needs from it."""

from __future__ import annotations

import sys
from typing import Any

from ..run_info import MUON, Run
from ..utils.introspection import algorithm_of
from ..utils.lazy import torch
from ..utils.types import Optimizer
from . import parallel
from .config_rules import DTYPES
from .engine import Engine
from .hooks import points
from .optimizers import muon
from .optimizers.adapter import OptimizerAdapter
from .optimizers.bf16 import Bf16Adapter
from .optimizers.half import FusedAdapter, UnfusedAdapter
from .optimizers.plain import PlainAdapter
from .optimizers.zero3 import Zero3Adapter
from .optimizers.zero12 import Zero12Adapter

_ADAPTERS: dict[tuple[str, str], type[OptimizerAdapter]] = {
    points.FUSED: FusedAdapter,
    points.UNFUSED: UnfusedAdapter,
    points.BF16: Bf16Adapter,
    points.ZERO12: Zero12Adapter,
    points.ZERO3: Zero3Adapter,
}


def running_release() -> str:
    return str(sys.modules["deepspeed"].__version__)


def adapter_for(engine: Engine, wrapper: Any = None) -> OptimizerAdapter | None:
    """Adapts the engine's wrapper, or one that it is about to get. Returns None if no adapter covers it.

    It goes by the exact type, because subclasses such as ZenFlow's replace the step.
    """
    wrapper = engine.raw.optimizer if wrapper is None else wrapper
    if wrapper is engine.user_optimizer:
        return None if engine.is_enabled("amp_enabled") else PlainAdapter(engine, wrapper)  # That amp is Apex's.
    kind = _ADAPTERS.get((type(wrapper).__module__, type(wrapper).__name__))
    return kind(engine, wrapper) if kind else None


def is_deepspeeds_wrapper(optimizer: object) -> bool:
    return any((kind.__module__, kind.__name__) in _ADAPTERS for kind in type(optimizer).__mro__)


def user_optimizer_in(optimizer: Any) -> Optimizer:
    return optimizer.optimizer if is_deepspeeds_wrapper(optimizer) else optimizer


def has_wrapper(engine: Engine) -> bool:
    return engine.raw.optimizer is not engine.user_optimizer


def name_of_wrapper(engine: Engine) -> str:
    """Names what steps the optimizer in an engine that no adapter covers."""
    return type(engine.raw.optimizer).__name__ if has_wrapper(engine) else "Apex amp"


def describe(adapter: OptimizerAdapter) -> Run:
    """This needs only the engine's config and model, so it also works while the optimizer is being built."""
    engine, raw = adapter.engine, adapter.engine.raw
    weights, accumulation = (DTYPES.get(str(dtype), "fp32") for dtype in raw.get_data_types())
    autocast = engine.is_enabled("torch_autocast_enabled")
    offload = raw.zero_offload_optimizer()
    name = algorithm_of(engine.user_optimizer)
    return Run(
        release=running_release(),
        family=adapter.family,
        stage=int(raw.zero_optimization_stage()),
        precision=weights,
        dynamic_loss_scale=weights == "fp16" and bool(raw.dynamic_loss_scale()),
        accumulation_steps=raw.gradient_accumulation_steps(),
        accumulation_precision=accumulation,
        autocast=("fp16" if raw.torch_autocast_dtype() == torch.float16 else "bf16") if autocast else None,
        clipping=engine.clips,
        offload=raw.zero_optimization() and offload is not None and offload.device != "none",
        overlap_comm=bool(raw.zero_overlap_comm()),
        contiguous_gradients=bool(raw.zero_contiguous_gradients()),
        reduce_scatter=bool(raw.zero_reduce_scatter()),
        predivide=raw.gradient_predivide_factor() != 1,
        optimizer=MUON if muon.is_deepspeeds(engine.user_optimizer) else name.replace(MUON, f"other {MUON}"),
        pipeline=bool(raw.pipeline_parallelism),
        moe=engine.has_experts,
        tensor_parallel=parallel.tensor_parallel_size(engine) > 1,
        sequence_parallel=parallel.sequence_parallel_size(engine) > 1,
        framework=adapter.training_loop.facts if adapter.training_loop else None,
        config=engine.config,
        features=frozenset(engine.features),
        initial_lrs=engine.initial_lrs(),
    )


def forward_variables(launcher: Any, prefix: str) -> None:
    """The multi-node launcher hands only variables with a listed prefix to the other hosts."""
    if prefix not in launcher.EXPORT_ENVS:
        launcher.EXPORT_ENVS.append(prefix)
