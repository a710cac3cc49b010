"""The fixed scripts. Each also runs in fp16 with one NaN step, which stock survives there."""

from __future__ import annotations

from dataclasses import replace

from .script import Script

_TRACED = ("spare_head",)

_HEALTHY = {
    "llama": Script("llama", accumulation=2, habits=("evaluate", "warm_up", "read_norm")),
    "llama-zero3": Script("llama", stage=3, habits=("reference_engine", "checkpointing")),
    "moe": Script("moe", stage=1, habits=("zero_grad",)),
    "t5": Script("t5", ranks=1, habits=("ema", *_TRACED)),
    "vit": Script("vit", stage=0, precision="fp32", habits=("resume",)),
    "convnet": Script("convnet", optimizer="sgd", stage=1, habits=("ema", "evaluate", *_TRACED)),
    "lstm": Script("lstm", precision="fp32", habits=("move_data",)),
    **{
        name: Script(name, optimizer="sgd", stage=0, precision="fp32", ranks=1, habits=_TRACED)
        for name in ("channels_last", "transposed", "sparse")
    },
    **{name: Script(name, ranks=1, habits=_TRACED) for name in ("scripted", "vmap", "float8")},
    "lora": Script("llama", "lora", stage=3, habits=("optimize_frozen",)),
    "two-adapters": Script("llama", "lora", stage=1, accumulation=2, habits=("swap_adapters",)),
    **{
        name: Script("llama", name, ranks=1)
        for name in ("dora", "lora_and_head", "adalora", "loha", "lokr", "vera", "oft", "ia3", "prompt", "prefix")
    },
    **{
        name: Script(optimizer=name, habits=("thaw_late",))
        for name in ("rprop", "adafactor", "schedule_free", "prodigy", "lion", "torchao_8bit", "bnb_8bit")
    },
    "badam": Script(optimizer="badam", stage=3),
    **{
        f"compiled-{way}": Script(compiled=way, ranks=1, habits=_TRACED)
        for way in ("model", "whole_graph", "layer", "function", "by_engine", "engine")
    },
    "compiled-zero3": Script(compiled="layer", stage=3, hpz=True),
    "two-engines": Script(habits=("second_engine", "freeze_before_step")),
    "ported-loop": Script(accumulation=2, habits=("zero_grad", "repeat_clipping")),
    "two-optimizers": Script(stage=1, ranks=1, habits=("second_optimizer", "ema_inside")),
    "selective-checkpointing": Script(habits=("checkpointing", *_TRACED)),
    "bare-backward": Script(habits=("bare_backward", "freeze_before_step")),
    "model-called-directly": Script(stage=1, habits=("call_model_directly", *_TRACED)),
    "cpu-adam": Script(optimizer="cpu_adam", offload="cpu", habits=("resume",)),
    "cpu-adam-zero3": Script(optimizer="cpu_adam", stage=3, offload="cpu", habits=("freeze_for_a_while",)),
    "nvme": Script(optimizer="cpu_adam", stage=3, offload="nvme"),
    "nvme-frozen": Script(optimizer="cpu_adam", stage=3, offload="nvme", habits=("freeze_for_a_while",)),
    "hpz": Script(stage=3, hpz=True, ranks=4),
}

SUITE = {**_HEALTHY, **{f"{name}-nan": replace(each, precision="fp16", nan=True) for name, each in _HEALTHY.items()}}
