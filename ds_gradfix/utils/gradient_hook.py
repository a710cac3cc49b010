"""A hook on a parameter's gradient that costs nothing once it is off."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .routing import current_backward


class GradientHook:
    def __init__(self, param: Any, hook: Callable[[Any], None]) -> None:
        self._param, self._handle = param, param.register_hook(hook)

    def remove(self) -> None:
        """torch would keep the emptied table of hooks, and enter Python for it in every later backward."""
        self._handle.remove()
        if not self._param._backward_hooks and current_backward() < 0:  # autograd may be reading the table
            self._param._backward_hooks = None
