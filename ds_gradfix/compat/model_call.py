"""Calls an engine's model as its forward does, without the timers, the counters and the hooks."""

import importlib
from contextlib import nullcontext

from .engine import Engine

# ZeRO-3's hooks keep these on the modules.
HOOK_COUNTERS = frozenset(
    (
        "ds_grads_remaining",
        "applied_pre_backward_ref_cnt",
        "_leaf_module_inputs_remaining",
        "_leaf_output_required_grad_num",
    )
)


def is_engine(module: object) -> bool:
    return isinstance(module, importlib.import_module("deepspeed.runtime.engine").DeepSpeedEngine)


def call_model(engine: Engine, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    raw = engine.raw
    autocast = getattr(importlib.import_module("deepspeed.runtime.engine"), "autocast_if_enabled", nullcontext)
    with autocast(raw):
        return raw.module(*(raw._cast_inputs_half(args) if raw.fp16_auto_cast() else args), **kwargs)
