"""Shows each gradient to the audit as autograd hands it to a parameter."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ...fingerprint.sketch import prepare_for
from ...utils.gradient_hook import GradientHook
from ...utils.lazy import torch
from ...utils.types import Tensor

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle


class ParameterHooks:
    """The hooks run on the gradient's own stream and wait for nothing, so they do not hide a race."""

    def __init__(self, params: Iterable[Tensor], see: Callable[[Tensor, Tensor | None], None]) -> None:
        """`see(param, gradient)` must be a method. The hooks hold it weakly, since a model can outlive its engine."""
        self._handles: dict[int, GradientHook] = {}
        self._taken_off: set[int] = set()
        self._node_handles: dict[int, RemovableHandle] = {}
        # torch cannot swap the contents of a tensor that has a weak reference, so the hooks go by its id.
        self._params = {id(param): (param, param._cdata) for param in params}
        self._see = weakref.WeakMethod(see)
        for param, _ in self._params.values():
            prepare_for(param)
            trainable = param.requires_grad
            param.requires_grad_(True)  # A frozen parameter may be unfrozen before the forward.
            self._handles[id(param)] = GradientHook(param, _hook_for(id(param), weakref.ref(self), self._node_handles))
            param.requires_grad_(trainable)

    def lost(self) -> list[Tensor]:
        """Return the parameters that have lost their hook: to the script, or as torch has swapped their contents."""
        return [it for key, (it, contents) in self._params.items() if it._cdata != contents or key in self._taken_off]

    def _hand_on(self, key: int, gradient: Tensor | None) -> None:
        see, param = self._see(), self._params[key][0]
        if see is not None and param.requires_grad:
            see(param, gradient)

    def remove(self) -> None:
        self._taken_off.update(key for key, hook in self._handles.items() if not hook.is_on)
        handles: list[GradientHook | RemovableHandle] = [*self._handles.values(), *self._node_handles.values()]
        for handle in handles:
            handle.remove()
        self._handles.clear()
        self._node_handles.clear()


def _hook_for(
    key: int, weak_hooks: weakref.ref[ParameterHooks], node_handles: dict[int, RemovableHandle]
) -> Callable[[Tensor], None]:
    """A hook on the tensor may precede the script's own, and also runs for autograd.grad. One on its node does neither.

    That node is hooked only once it runs: one that is made or kept ahead remembers the wrong stream or ZeRO-3's shape.
    """

    def on_node(gradients: tuple[Tensor | None, ...]) -> None:
        if (hooks := weak_hooks()) is not None:
            hooks._hand_on(key, gradients[0])

    def on_tensor(gradient: Tensor) -> None:
        if (earlier := node_handles.pop(key, None)) is not None:
            earlier.remove()
        if (node := torch._C._current_autograd_node()) is not None:
            node_handles[key] = node.register_prehook(on_node)

    return on_tensor
