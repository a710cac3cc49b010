"""PyTorch's optimizers, DeepSpeed's real CPU Adam, and other people's, whose state is of every kind."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import torch
from maintenance.releases import cache_folder, install_aside

# These are kept out of the environment, where transformers would load some of them into every process.
_PACKAGES = (
    *("badam==1.4", "bitsandbytes==0.51.0", "lion-pytorch==0.2.5"),
    *("prodigyopt==1.1.2", "schedulefree==1.4.1", "torchao==0.18.0"),
)

# Each optimizer has the path of its class, and its arguments.
OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw": ("torch.optim.AdamW", {"lr": 1e-2}),
    "sgd": ("torch.optim.SGD", {"lr": 0.1, "momentum": 0.5}),
    "rprop": ("torch.optim.Rprop", {"lr": 1e-3}),
    "cpu_adam": ("deepspeed.ops.adam.DeepSpeedCPUAdam", {"lr": 1e-2}),
    "adafactor": ("transformers.optimization.Adafactor", {"lr": 1e-2, "relative_step": False}),
    "schedule_free": ("schedulefree.AdamWScheduleFree", {"lr": 1e-2}),
    "prodigy": ("prodigyopt.Prodigy", {"d0": 1e-3}),
    "lion": ("lion_pytorch.Lion", {"lr": 1e-3}),
    "torchao_8bit": ("torchao.optim.AdamW8bit", {"lr": 1e-2, "block_size": 1}),
    "bnb_8bit": ("bitsandbytes.optim.AdamW8bit", {"lr": 1e-2, "min_8bit_size": 16}),
    "badam": ("torch.optim.AdamW", {"lr": 1e-2}),
}
# The pinned 8-bit optimizers do not import on an old torch, where their scripts count as those that stock cannot run.
RUNNABLE = [name for name in OPTIMIZERS if torch.__version__ >= "2.6" or not name.endswith("_8bit")]


@functools.cache
def _find_packages() -> None:
    sys.path += [str(install_aside(cache_folder() / "packages" / each, each)) for each in _PACKAGES]


def optimizer_class(name: str) -> Any:
    _find_packages()
    module, _, class_name = OPTIMIZERS[name][0].rpartition(".")
    return getattr(importlib.import_module(module), class_name)


def build(name: str, model: torch.nn.Module, params: list[Any]) -> Any:
    optimizer = optimizer_class(name)(params, **OPTIMIZERS[name][1])
    if name == "schedule_free":
        optimizer.train()
    return _by_blocks(optimizer, model) if name == "badam" else optimizer


def _by_blocks(optimizer: Any, model: torch.nn.Module) -> Any:
    """BAdam trains one block at a time, and rebuilds ZeRO-3's master weights at each change."""
    from transformers.integrations import HfDeepSpeedConfig

    zero3 = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})  # While this lives, BAdam sees ZeRO-3.
    import badam

    named = list(model.named_parameters())
    blocks = [[prefix] for prefix in dict.fromkeys(name.rpartition(".")[0] + "." for name, _ in named)]
    blockwise = badam.BlockOptimizer(optimizer, named, blocks, switch_block_every=2, switch_mode="ascending", verbose=0)
    del zero3
    return blockwise
