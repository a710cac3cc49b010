"""The two autograd functions that ZeRO-3 keeps on each module, to gather and release its weights in the backward."""

from typing import Any

from ..utils.lazy import torch
from ..utils.types import Module

_NAMES = ("pre_bwd_fn", "post_bwd_fn")


class HiddenHooks:
    """Holds modules' functions for a while, so that no other module can find them."""

    def __init__(self) -> None:
        self._taken: list[tuple[Module, dict[str, object]]] = []

    def hide(self, module: Module) -> None:
        # torch.compile's wrapper also forwards assignments, so its functions have landed on its child.
        for each in (module, *module.children()):
            self._taken.append((each, {name: vars(each).pop(name) for name in _NAMES if name in vars(each)}))

    def restore(self) -> None:
        """A module that was given functions twice keeps the first, as on stock."""
        while self._taken:
            module, functions = self._taken.pop()
            vars(module).update(functions)


def is_root(offload: Any, module: Module) -> bool:
    return module is offload.module


def may_forward_attributes(module: Module) -> bool:
    return type(module).__getattr__ is not torch.nn.Module.__getattr__


def make_gathering_hook(offload: Any, module: Module) -> None:
    """Runs ZeRO-3's forward hook on an empty output. That makes the function if it is missing, and does no more."""
    for handle in offload.backward_hooks:
        if hook := module._forward_hooks.get(handle.id):
            hook(module, (), ())
