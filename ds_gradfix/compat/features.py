"""Finds a run's runtime features in the engine's arguments, in the built engine, and in a loss."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from ..run_info import Feature
from ..utils.graph import walk
from ..utils.lazy import torch
from ..utils.types import Module, ProcessGroup, Tensor
from .engine import Engine
from .hooks.calls import EngineBuild

_TILED_MODULE = "deepspeed.runtime.sequence_parallel.ulysses_sp"
_TILED = {
    "TiledFusedLogitsLoss": Feature.TILED_LOSS,
    **dict.fromkeys(("TiledMLP", "SequenceTiledCompute", "TiledLoss"), Feature.TILED_COMPUTE),
}
_NORMS_OF_PROJECTION = {"q_proj": ("q_norm", "q_layernorm"), "k_proj": ("k_norm", "k_layernorm"), "v_proj": ("v_norm",)}


def of_arguments(build: EngineBuild) -> Iterator[Feature]:
    """Call this before the engine casts or partitions the model."""
    params = list(build.model.parameters()) if isinstance(build.model, torch.nn.Module) else []
    given = build.params if isinstance(build.params, (list, tuple)) else ()
    groups = [each for each in given if isinstance(each, dict)]
    shown = {
        Feature.ZERO_INIT: any(hasattr(param, "ds_id") for param in params),
        Feature.FP8_WEIGHTS: any(param.is_floating_point() and param.element_size() == 1 for param in params),
        Feature.GROUP_SETTINGS: any(_departs_from_config(group, build.config) for group in groups),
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
    for module in engine.raw.module.modules():
        names = {kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("deepspeed.")}
        if "DistributedAttention" in names:
            yield Feature.SEQUENCE_EXCHANGE_BATCH_FIRST if module.gather_idx == 1 else Feature.SEQUENCE_EXCHANGE
        elif "TopKGate" in names and module.k > 2 and module.drop_tokens:
            yield Feature.TOP_K_GATE
        if _has_rounded_buffer(module):
            yield Feature.ROUNDED_BUFFER
    if any(True for _ in head_norm_weights(engine)):
        yield Feature.HEAD_NORMS


def _has_rounded_buffer(module: Module) -> bool:
    """transformers' models list what must stay in fp32. The list without "strict" is for fp16 alone."""
    strict, for_fp16 = (
        vars(module).get(name) or getattr(type(module), name, None) or ()
        for name in ("_keep_in_fp32_modules_strict", "_keep_in_fp32_modules")
    )
    listed = {torch.bfloat16: [*strict], torch.float16: [*strict, *for_fp16]} if strict or for_fp16 else None
    return listed is not None and any(
        re.search(".*".join(map(re.escape, pattern.split("*"))), name)
        for name, buffer in module.named_buffers()
        for pattern in listed.get(buffer.dtype, ())
    )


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


def may_be_tiled() -> bool:
    return _TILED_MODULE in sys.modules


def of_loss(loss: Tensor) -> Iterator[Feature]:
    """This cannot see into a reentrant checkpoint."""
    for node, _ in walk(getattr(loss, "grad_fn", None)):
        function = getattr(node, "_forward_cls", None)
        if function is not None and function.__module__ == _TILED_MODULE and function.__name__ in _TILED:
            yield _TILED[function.__name__]
