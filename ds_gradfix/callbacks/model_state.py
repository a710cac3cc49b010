"""Notices whether a script hands its model anything past the inputs, as in an attribute or a buffer."""

from __future__ import annotations

import functools
import inspect
import itertools
import numbers
from typing import Any

from ..compat.model_call import HOOK_COUNTERS
from ..utils.introspection import MODEL_LIBRARIES, is_scripts_class, is_user_code
from ..utils.lazy import torch
from ..utils.types import Module

PLAIN_TYPES = frozenset((type(None), bool, int, float, str))
_MACHINERY = ("torch.", "deepspeed.", "ds_gradfix.")  # Their objects, such as the handle of a hook, hold no data.
_OUTERMOST = 4  # A script sets its attributes on the model, or on what a wrapper or two hold.
_MOST_MEMBERS = 256


@functools.cache
def _bookkeeping() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module())) - {"_buffers"} | HOOK_COUNTERS


def _summary(value: Any, depth: int, seen: set[int]) -> object:
    """It holds on to no tensor, and reads nothing from the device."""
    if type(value) in PLAIN_TYPES:
        return value
    if id(value) in seen:  # The layers often share one config.
        return None
    if isinstance(value, torch.Tensor):
        is_plain = type(value) is torch.Tensor and not (value.requires_grad or value.is_inference())
        return id(value), value._version if is_plain else None
    if isinstance(value, numbers.Number):
        return repr(value)
    if not depth or callable(value) or inspect.ismodule(value) or type(value).__module__.startswith(_MACHINERY):
        return None
    seen.add(id(value))
    members = value if isinstance(value, (dict, list, tuple)) else getattr(value, "__dict__", None)
    if members is None:
        return id(value)
    members = itertools.islice(dict.values(members) if isinstance(members, dict) else members, _MOST_MEMBERS)
    return [_summary(each, depth - 1, seen) for each in members]


def has_scripts_code(model: Module) -> bool:
    """Such code can get data by more ways than can be watched: globals, a context, or a write through `.data`."""
    modules = list(model.modules())
    functions = (
        it
        for each in modules
        for it in (each.forward, *each._forward_pre_hooks.values(), *each._forward_hooks.values())
    )
    return any(is_scripts_class(type(each)) for each in modules) or any(
        is_user_code(getattr(each, "func", each), *MODEL_LIBRARIES) for each in functions
    )


class ModelState:
    """Watches the outermost modules, and all of the script's own classes. A library's layers read no added attribute.

    `has_scripts_code` does not cover the inner ones, since the script may set them after a step's last forward.
    """

    def __init__(self, model: Module) -> None:
        modules = enumerate(model.modules())
        self._modules = [it for index, it in modules if index < _OUTERMOST or is_scripts_class(type(it))]
        self._params = list(model.parameters())
        self._last: object = None

    def has_changed(self) -> bool:
        """Compares with the call before. It runs in every forward, so plain values and empty dicts take no call."""
        skipped, seen = _bookkeeping(), set[int]()
        values = [value for module in self._modules for name, value in vars(module).items() if name not in skipped]
        now = [
            it if type(it) in PLAIN_TYPES else [] if type(it) is dict and not it else _summary(it, 2, seen)
            for it in values
        ]
        before, self._last = self._last, (now, [param.requires_grad for param in self._params])
        return before is not None and before != self._last
