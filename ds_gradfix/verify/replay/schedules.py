"""Writes a case's learning-rate schedule in two ways: for DeepSpeed's config, and for plain PyTorch."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

_WARMUP, _TOTAL, _LOWEST = 2, 10, 0.25


def in_config(kind: str | None, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    if kind is None:
        return {}
    lrs = [group["lr"] for group in optimizer.param_groups]
    bounds = {"warmup_min_lr": [_LOWEST * lr for lr in lrs], "warmup_max_lr": lrs}
    by_kind: dict[str, dict[str, Any]] = {
        "inherited": {},
        "WarmupLR": bounds,
        "WarmupDecayLR": {**bounds, "total_num_steps": _TOTAL},
        "WarmupCosineLR": {"warmup_min_ratio": _LOWEST, "cos_min_ratio": 0.0, "total_num_steps": _TOTAL},
    }
    common = {"warmup_num_steps": _WARMUP, "warmup_type": "linear"}
    return {"scheduler": {"type": kind.replace("inherited", "WarmupLR"), "params": {**by_kind[kind], **common}}}


def in_pytorch(kind: str | None, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LambdaLR:
    return torch.optim.lr_scheduler.LambdaLR(optimizer, functools.partial(_factor, kind))


def _factor(kind: str | None, steps_taken: int) -> float:
    """DeepSpeed's schedules begin to count after the first step, which gets their lowest learning rate."""
    if kind is None:
        return 1 / (1 + steps_taken / 2)
    count, lowest = steps_taken - 1, 0.0 if kind == "inherited" else _LOWEST
    if count < 0:
        return 0.0 if kind == "WarmupCosineLR" else lowest
    if count < _WARMUP:
        return lowest + (1 - lowest) * count / _WARMUP
    if kind == "WarmupCosineLR":
        return (1 + math.cos(math.pi * (count - _WARMUP + 1) / (_TOTAL - _WARMUP))) / 2
    return lowest + (1 - lowest) * ((_TOTAL - count) / (_TOTAL - _WARMUP) if kind == "WarmupDecayLR" else 1)
