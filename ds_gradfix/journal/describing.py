"""What a diff must know of a run, with or without DeepSpeed, to tell rounding from a difference."""

from __future__ import annotations

from typing import Any

from ..compat.lazy import torch


def describe_run(model: Any, precision: str, ranks: int, accumulation_steps: int) -> dict[str, Any]:
    on_gpu = any(param.is_cuda for param in model.parameters())
    if precision == "fp32" and on_gpu and torch.get_float32_matmul_precision() != "highest":
        precision = "tf32"
    drops = any(isinstance(each, torch.nn.modules.dropout._DropoutNd) and each.p > 0 for each in model.modules())
    return {
        "model": type(model).__name__,
        "precision": precision,
        "ranks": ranks,
        "accumulation_steps": accumulation_steps,
        "dropout": drops,
    }
