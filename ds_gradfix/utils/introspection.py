"""Inspects optimizers and functions, including those that the script has written or wrapped."""

import inspect
import numbers
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any

from .lazy import torch
from .types import Optimizer

MODEL_LIBRARIES = ("transformers", "peft", "accelerate", "trl", "kernels", "bitsandbytes", "liger_kernel")


def learning_rate_of(group: Mapping[str, Any]) -> float:
    """Returns 0 if the group's learning rate is missing or is not a number, such as a callable schedule."""
    rate = group.get("lr")
    return float(rate) if isinstance(rate, numbers.Real) or (torch.is_tensor(rate) and rate.numel() == 1) else 0.0


def stepping_class(optimizer: Optimizer) -> str:
    """Names the class whose step() runs, such as "torch.SGD". That need not be the optimizer's own class."""
    step: Callable[..., object] = optimizer.step
    # A scheduler counts the calls through a wrapper of torch's own. Any other wrapper may do anything.
    while _library_of(step) in ("torch", "ds_gradfix") and hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    name = getattr(inspect.unwrap(step), "__qualname__", "").removesuffix(".step")
    return f"{_library_of(step)}.{name}"


def algorithm_of(optimizer: object) -> str:
    """Returns its class's name in lower case. A script's subclass that keeps its parent's step goes by the parent's."""
    kinds = type(optimizer).__mro__
    # torch may give a subclass a wrapper of its parent's step, so the owner is the last class that has the function.
    steps = {inspect.unwrap(vars(each)["step"]): each for each in kinds if "step" in vars(each)}
    owner = next((each for each in kinds if each in steps.values()), kinds[0])
    # A library may share one step among all its optimizers, as bitsandbytes does.
    libraries = ("torch", "deepspeed", library_of_class(owner))
    return next(each for each in kinds if library_of_class(each) in libraries).__name__.lower()


def decouples_decay(optimizer: Optimizer) -> bool:
    """Says whether an Adam keeps the weight decay out of the gradient, as AdamW does."""
    flag = getattr(optimizer, "adam_w_mode", optimizer.defaults.get("decoupled_weight_decay", False))
    return "adamw" in algorithm_of(optimizer) or bool(flag)


def has_builtin_step(optimizer: Optimizer) -> bool:
    """Only torch's and DeepSpeed's own optimizers are known to move the weights in every step."""
    return stepping_class(optimizer).partition(".")[0] in ("torch", "deepspeed")


def _library_of(function: object) -> str:
    """Reads the function's globals, since functools.wraps overwrites its __module__."""
    return str(getattr(function, "__globals__", {}).get("__name__", "")).partition(".")[0]


def has_step_hooks(optimizer: Optimizer) -> bool:
    everywhere = vars(sys.modules["torch.optim.optimizer"])
    return any(
        vars(optimizer).get(f"_optimizer_step_{when}_hooks") or everywhere.get(f"_global_optimizer_{when}_hooks")
        for when in ("pre", "post")
    )


def is_user_code(function: object, *libraries: str) -> bool:
    """Returns whether it, or anything that it wraps, comes from outside DeepSpeed, torch, us and `libraries`."""
    while _library_of(function) in ("deepspeed", "torch", "ds_gradfix", *libraries):
        if (function := getattr(function, "__wrapped__", None)) is None:
            return False
    return True


def library_of_class(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def is_scripts_class(kind: type) -> bool:
    library = library_of_class(kind)
    is_known = library in ("builtins", "torch", "numpy", "deepspeed", "ds_gradfix", *MODEL_LIBRARIES)
    return not (is_known or library in getattr(sys, "stdlib_module_names", ()))  # Python 3.9 has no such list.


def names_in_callers(with_locals: bool = False) -> set[str]:
    """Returns the attributes and outer names in the code of the script's three innermost frames."""
    frame: FrameType | None = sys._getframe()
    codes: list[CodeType] = []
    while frame is not None and len(codes) < 3:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in ("ds_gradfix", "accelerate") or module.startswith("ds_gradfix.verify"):
            codes.append(frame.f_code)
        frame = frame.f_back
    codes += [each for code in codes for each in code.co_consts if isinstance(each, CodeType)]  # As for comprehensions.
    names = {name for code in codes for name in (*code.co_names, *code.co_freevars)}
    return names.union(*(code.co_varnames for code in codes)) if with_locals else names


def has_foreign_method(owner: object) -> bool:
    """Says whether any of its methods comes from outside DeepSpeed, torch and the plugin."""
    members = (each for kind in type(owner).__mro__ for each in vars(kind).items())
    names = {name for name, member in members if inspect.isfunction(member) and not name.startswith("__")}
    return any(is_user_code(getattr(owner, name), "contextlib", "typing_extensions") for name in names)


def script_overrides(owner: object, *methods: str) -> bool:
    """Returns whether the script has replaced or wrapped any of these methods. The owner need not have them all."""
    return any(is_user_code(getattr(owner, name)) for name in methods if hasattr(type(owner), name))
