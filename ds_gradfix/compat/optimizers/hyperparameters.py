"""The settings of the optimizers whose step can be predicted: torch's SGD and Adam, FusedAdam and CPU Adam."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Union

from ...utils.introspection import has_step_hooks, script_overrides, stepping_class
from ...utils.lazy import torch
from ...utils.types import Optimizer, Tensor
from .adapter import OptimizerAdapter


@dataclass(frozen=True)
class Sgd:
    rate: float
    weight_decay: float
    maximize: bool
    momentum: float
    dampening: float
    nesterov: bool


@dataclass(frozen=True)
class Adam:
    rate: float
    weight_decay: float
    maximize: bool
    betas: tuple[float, ...]
    eps: float
    decoupled: bool
    amsgrad: bool = False
    corrects_bias: bool = True


Hyperparameters = Union[Sgd, Adam]
_USUAL_SETTINGS = ("lr", "weight_decay", "eps", "momentum", "dampening", "nesterov", "alpha", "maximize")


def hyperparameters_of(inner: Optimizer, group: dict[str, Any]) -> Hyperparameters | None:
    name = stepping_class(inner)
    if name not in ("torch.SGD", "torch.Adam", "torch.AdamW", "deepspeed.FusedAdam", "deepspeed.DeepSpeedCPUAdam"):
        return None
    rate, decay, maximize = float(group["lr"]), float(group["weight_decay"]), bool(group.get("maximize"))
    if name == "torch.SGD":
        return Sgd(rate, decay, maximize, group["momentum"], group["dampening"], group["nesterov"])
    betas, eps = tuple(map(float, group["betas"])), float(group["eps"])
    if name.startswith("deepspeed"):
        decoupled = bool(inner.adam_w_mode)  # type: ignore[attr-defined]
        return Adam(rate, decay, False, betas, eps, decoupled, corrects_bias=group["bias_correction"])
    decoupled = group.get("decoupled_weight_decay", False) or name == "torch.AdamW"
    return Adam(rate, decay, maximize, betas, eps, decoupled, group["amsgrad"])


def numeric_settings(inner: Optimizer, group: dict[str, Any]) -> dict[str, float]:
    """Returns a group's usual settings for any optimizer. Other keys may be state, or the script's own."""
    found = {key: group.get(key) for key in _USUAL_SETTINGS}
    found.update(zip(("beta1", "beta2", "beta3"), group.get("betas") or ()))
    if isinstance(known := hyperparameters_of(inner, group), Adam):
        found.update(bias_correction=known.corrects_bias, amsgrad=known.amsgrad)
        found["decoupled_weight_decay"] = known.decoupled if known.weight_decay else None
    return {key: float(value) for key, value in found.items() if isinstance(value, (int, float, torch.Tensor))}


def is_predictable(inner: Optimizer, master: Tensor) -> bool:
    """A step cannot be predicted if a script's hook or a GradScaler takes part in it, or if it rounds coarsely."""
    is_scripts = has_step_hooks(inner) or script_overrides(inner, "_init_group")
    return master.dtype == torch.float32 and not is_scripts and getattr(inner, "grad_scale", None) is None


def steps_counted(inner: Optimizer, group: dict[str, Any], master: Tensor) -> int:
    count = int((inner.state.get(master) or {}).get("step", 0))
    if count or not inner.state.get(master) or stepping_class(inner) != "deepspeed.FusedAdam":
        return count
    last = next(each for each in reversed(group["params"]) if inner.state.get(each))  # FusedAdam counts only there.
    return int(inner.state[last]["step"])


def was_stepped_by_build(adapter: OptimizerAdapter) -> bool:
    """Returns whether the step counts show that building the engine has stepped the optimizer."""
    inner = adapter.inner
    if adapter.had_state_before_build or all(hyperparameters_of(inner, group) is None for group in inner.param_groups):
        return False
    return any(int(state.get("step", 0)) for state in inner.state.values())
