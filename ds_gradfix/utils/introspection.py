"""What can be read from any optimizer, also from one that the script has written or wrapped."""

from __future__ import annotations

import inspect
import numbers
import sys
from collections.abc import Mapping
from typing import Any

from .lazy import torch


def learning_rate_of(group: Mapping[str, Any]) -> float:
    """0 where the group has no learning rate that is a number, such as a schedule in its place."""
    rate: Any = group.get("lr")
    return float(rate) if isinstance(rate, numbers.Real) or (torch.is_tensor(rate) and rate.numel() == 1) else 0.0


def stepping_class(optimizer: Any) -> str:
    """Such as "torch.SGD". It goes by the code that runs, and not by the optimizer's class."""
    step = optimizer.step
    # A scheduler counts the calls through a wrapper of torch's own. Any other wrapper may do anything.
    while _library_of(step) in ("torch", "ds_gradfix") and hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    name = getattr(inspect.unwrap(step), "__qualname__", "").removesuffix(".step")
    return f"{_library_of(step)}.{name}"


def has_librarys_step(optimizer: Any) -> bool:
    """Only torch's and DeepSpeed's own optimizers are known to move the weights in every step."""
    return stepping_class(optimizer).partition(".")[0] in ("torch", "deepspeed")


def _library_of(function: Any) -> str:
    """Unlike __module__, this is not copied by functools.wraps."""
    return str(getattr(function, "__globals__", {}).get("__name__", "")).partition(".")[0]


def has_step_hooks(optimizer: Any) -> bool:
    everywhere = vars(sys.modules["torch.optim.optimizer"])
    return any(
        vars(optimizer).get(f"_optimizer_step_{when}_hooks") or everywhere.get(f"_global_optimizer_{when}_hooks")
        for when in ("pre", "post")
    )


def is_scripts_own(function: Any, *libraries: str) -> bool:
    """Whether it, or anything that it wraps, comes from elsewhere than DeepSpeed, torch, the plugin and `libraries`."""
    while _library_of(function) in ("deepspeed", "torch", "ds_gradfix", *libraries):
        if (function := getattr(function, "__wrapped__", None)) is None:
            return False
    return True


def has_own(owner: Any, *methods: str) -> bool:
    """Whether the script has its own version of any of these. The owner need not have them all."""
    return any(is_scripts_own(getattr(owner, name)) for name in methods if hasattr(type(owner), name))
