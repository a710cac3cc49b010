"""What can be read from any optimizer, also from one that the script has written or wrapped."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Mapping
from typing import Any

from .lazy import torch


def rate_of(group: Mapping[str, Any]) -> float:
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


def is_scripts_own(function: Any) -> bool:
    """For a function or method of DeepSpeed's or torch's, as it is now. A wrapper counts as what it says it wraps."""
    return _library_of(inspect.unwrap(function)) not in ("deepspeed", "torch")
