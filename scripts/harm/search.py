"""Seeded random scripts, which combine what the suite tries one at a time."""

from __future__ import annotations

import random
from typing import Any

from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.versions import within

from .script import Script


def draw_script(seed: int, release: str) -> Script:
    chance = random.Random(seed)
    while not is_valid(script := _draw(chance, seed), release):
        pass
    return script


def _draw(chance: random.Random, seed: int) -> Script:
    prepare_cpu()
    from .habits import HABITS
    from .models import ADAPTERS, ARCHITECTURES
    from .optimizers import OPTIMIZERS

    def sometimes(probability: float, *values: Any) -> Any:
        return chance.choice(values) if chance.random() < probability else None

    adapter, stage = sometimes(0.2, *ADAPTERS), chance.randrange(4)
    hpz = stage == 3 and chance.random() < 0.1
    return Script(
        model="llama" if adapter else chance.choice(list(ARCHITECTURES)),
        adapter=adapter,
        optimizer=chance.choice(["adamw", "sgd", *OPTIMIZERS]),
        stage=stage,
        precision=chance.choice(("fp32", "bf16", "fp16", "fp16")),
        offload=sometimes(0.3 if stage else 0, "cpu", "nvme" if stage == 3 else "cpu"),
        hpz=hpz,
        ranks=4 if hpz else chance.choice((1, 2)),
        accumulation=chance.choice((1, 1, 2)),
        clip=chance.choice((0.0, 0.1, 1.0)),
        compiled=sometimes(0.15, "model", "whole_graph", "layer", "function", "by_engine", "engine"),
        habits=tuple(name for name in HABITS if chance.random() < (0.4 if name == "spare_head" else 0.12)),
        nan=chance.random() < 0.4,
        seed=seed,
    )


def is_valid(script: Script, release: str) -> bool:
    """Is false for what makes no sense, and for what the release lacks."""
    habits, stage = set(script.habits), script.stage
    refused = (
        script.adapter and script.model != "llama",
        script.offload and stage < (3 if script.offload == "nvme" else 1),
        script.hpz and (stage != 3 or script.ranks != 4),
        script.model in ("channels_last", "transposed") and stage,  # ZeRO flattens them.
        script.model in ("scripted", "vmap") and stage == 3,
        script.model == "sparse" and (stage or script.optimizer != "sgd"),
        script.optimizer == "badam" and (stage != 3 or script.adapter or script.offload or habits - {"evaluate"}),
        script.optimizer == "torchao_8bit" and script.compiled,
        script.compiled and script.model in ("llama", "moe", "t5", "vit") and stage == 3,  # That takes minutes.
        "swap_adapters" in habits and (script.adapter != "lora" or script.accumulation != 2),
        "bare_backward" in habits and (not stage or "call_model_directly" in habits or within(release, "<0.18.3")),
        # The plugin rightly stops these: they return the logits beside the loss, and DeepSpeed divides at both.
        "bare_backward" in habits and script.accumulation > 1 and script.model in ("llama", "moe", "t5", "vit"),
        # A weight is whole only inside its own layer's forward.
        stage == 3 and habits & {"ema", "second_optimizer", "move_data"},
        "second_optimizer" in habits and script.ranks > 1,  # Nothing would reduce its gradient.
        # The plugin rightly stops it: CPU Adam steps a copy of a non-contiguous tensor, so the weight never moves.
        script.model in ("channels_last", "transposed") and script.optimizer == "cpu_adam",
    )
    return not any(refused)
