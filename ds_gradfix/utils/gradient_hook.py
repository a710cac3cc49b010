"""A hook on a parameter's gradient that costs nothing once it is off."""

from collections.abc import Callable

from .routing import current_backward
from .types import Tensor


class GradientHook:
    def __init__(self, param: Tensor, hook: Callable[[Tensor], None]) -> None:
        self._param, self._handle = param, param.register_hook(hook)

    @property
    def is_on(self) -> bool:
        """A script may reset a parameter's table of hooks."""
        return self._handle.id in (self._param._backward_hooks or ())

    def remove(self) -> None:
        """Also drops the emptied table of hooks, for which torch would enter Python in every later backward."""
        self._handle.remove()
        if not self._param._backward_hooks and current_backward() < 0:  # A backward may be reading the table.
            self._param._backward_hooks = None
