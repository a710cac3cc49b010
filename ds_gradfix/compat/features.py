"""Finds a run's runtime features in the engine's arguments, and in the built engine."""

from collections.abc import Iterator
from typing import Any

from ..run_info import Feature
from ..utils.lazy import torch
from ..utils.types import ProcessGroup, Tensor
from . import own_dtypes, parallel
from .engine import Engine
from .hooks.calls import EngineBuild

_NORMS_OF_PROJECTION = {"q_proj": ("q_norm", "q_layernorm"), "k_proj": ("k_norm", "k_layernorm"), "v_proj": ("v_norm",)}


def of_arguments(build: EngineBuild) -> Iterator[Feature]:
    """Call this before the engine casts or partitions the model."""
    model = build.model if isinstance(build.model, torch.nn.Module) else torch.nn.Module()
    is_partitioned = any(hasattr(param, "ds_id") for param in model.parameters())
    given = build.params if isinstance(build.params, (list, tuple)) else ()
    groups = [each for each in given if isinstance(each, dict)]
    shown = {
        Feature.ZERO_INIT: is_partitioned,
        Feature.FP32_BUFFERS: bool(own_dtypes.in_fp32(own_dtypes.rope_frequencies(model))),
        Feature.ROPE_UNDER_INIT: is_partitioned and any(own_dtypes.rope_frequencies(model)),
        Feature.FP8_WEIGHTS: any(own_dtypes.is_fp8(each) and not each.requires_grad for each in model.parameters()),
        Feature.GROUP_SETTINGS: any(_departs_from_config(group, build.config) for group in groups),
        Feature.STRIDED_WEIGHT: any(
            it.requires_grad and it.layout == torch.strided and not it.is_contiguous() for it in model.parameters()
        ),
        Feature.OWN_SCHEDULER: build.scheduler is not None,
    }
    return (feature for feature, is_shown in shown.items() if is_shown)


def _departs_from_config(group: dict[str, Any], config: Any) -> bool:
    configured = {"weight_decay": 0, **(getattr(config, "optimizer_params", None) or {})}
    return any(key in group and group[key] != configured.get(key) for key in ("lr", "weight_decay", "momentum"))


def note_built(engine: Engine) -> None:
    engine.features.update(_of_model(engine))
    if any(group.get("amsgrad") for group in getattr(engine.user_optimizer, "param_groups", ())):
        engine.features.add(Feature.AMSGRAD)
    if engine.spans_nodes:
        engine.features.add(Feature.SEVERAL_NODES)
    for other in engine.others():
        for one, second in ((engine, other), (other, engine)):
            if second.accumulation_steps > 1:
                one.features.add(Feature.OTHER_ENGINE)


def _of_model(engine: Engine) -> Iterator[Feature]:
    if any(any(own_dtypes.listed_buffers(module, engine.weight_dtype)) for module in engine.model.modules()):
        yield Feature.LISTED_BUFFER
    if _averages_over_sequence(engine):
        yield Feature.AVERAGED_SEQUENCE
    if any(True for _ in head_norm_weights(engine)):
        yield Feature.HEAD_NORMS


def _averages_over_sequence(engine: Engine) -> bool:
    """Megatron's loss needs the sum. That of DeepSpeed's own Ulysses gathers with a gradient, so it needs the mean."""
    raw = engine.raw
    if not (parallel.sequence_parallel_size(engine) > 1 and parallel.script_gives_data_parallel_group(engine)):
        return False
    # ZeRO-3 does sum what it all-reduces in its contiguous bucket.
    has_bucket = (
        raw.zero_optimization_stage() == 3 and raw.zero_contiguous_gradients() and not raw.zero_reduce_scatter()
    )
    sizes = (getattr(param, "ds_numel", 0) for param in engine.model.parameters() if param.requires_grad)
    return not has_bucket or any(size > raw.zero_reduce_bucket_size() for size in sizes)


def head_norm_weights(engine: Engine) -> Iterator[tuple[Tensor, ProcessGroup]]:
    """Yields each norm weight that AutoTP copies to all ranks although it sees one rank's heads, with its group."""
    for module in engine.model.modules():
        children = dict(module.named_children())
        for name, norms in _NORMS_OF_PROJECTION.items():
            projection = children.get(name)
            projection = getattr(projection, "base_layer", projection)  # PEFT wraps the layer.
            is_split = type(projection).__module__ == "deepspeed.module_inject.layers"
            ranks = getattr(projection, "mp_group", None) if is_split else None
            if ranks is not None and not getattr(projection, "gather_output", False):
                for param in (param for norm in norms if norm in children for param in children[norm].parameters()):
                    # One that has a hook is summed already, by a newer release or by the script.
                    if not (getattr(param, "tensor_model_parallel", False) or param._backward_hooks):
                        yield param, ranks
