"""What a diff must know of a run, with or without DeepSpeed, to tell rounding from a difference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..utils.introspection import learning_rate_of
from ..utils.lazy import torch


def describe_run(model: Any, precision: str, ranks: int, accumulation_steps: int) -> dict[str, Any]:
    on_gpu = any(param.is_cuda for param in model.parameters())
    if precision == "fp32" and on_gpu and _multiplies_in_tf32():
        precision = "tf32"
    drops = any(isinstance(each, torch.nn.modules.dropout._DropoutNd) and each.p > 0 for each in model.modules())
    return {
        "model": type(model).__name__,
        "precision": precision,
        "ranks": ranks,
        "accumulation_steps": accumulation_steps,
        "dropout": drops,
    }


def _multiplies_in_tf32() -> bool:
    """From torch 2.9 on, the older getter raises once a script has used the newer switch. The newer one knows both."""
    if hasattr(torch.backends, "fp32_precision"):
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return bool(torch.get_float32_matmul_precision() != "highest")


def largest_rate(groups: Sequence[Mapping[str, Any]]) -> float | None:
    """None if a group has a function in its place."""
    return (
        None if any(callable(group.get("lr")) for group in groups) else max(map(learning_rate_of, groups), default=None)
    )
