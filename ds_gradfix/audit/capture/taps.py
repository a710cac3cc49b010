"""Fingerprints each gradient as autograd hands it to a parameter."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from ...fingerprint.sketch import signs_on
from ...utils.gradient_hook import GradientHook
from ...utils.lazy import torch


class Taps:
    """They run on the gradient's own stream, and wait for nothing."""

    def __init__(self, params: Iterable[Any], see: Callable[[Any, Any], None]) -> None:
        """see(param, gradient) is a method. The hooks hold it weakly, since a model can outlive its engine."""
        self._handles: list[GradientHook] = []
        self._node_handles: dict[Any, Any] = {}
        # torch cannot swap the contents of a tensor that has a weak reference, so the hooks go by its id.
        self._params = {id(param): (param, param._cdata) for param in params}
        self._see = weakref.WeakMethod(see)
        for param, _ in self._params.values():
            signs_on(param.device)  # copying them there later would drain a stream inside the backward
            trainable = param.requires_grad
            param.requires_grad_(True)  # a frozen one may be thawed before the forward
            self._handles.append(GradientHook(param, _hook_for(id(param), weakref.ref(self), self._node_handles)))
            param.requires_grad_(trainable)

    def lost(self) -> list[Any]:
        """Those whose contents torch has swapped since, which takes their hooks away."""
        return [param for param, contents in self._params.values() if param._cdata != contents]

    def _hand_on(self, key: int, gradient: Any) -> None:
        see, param = self._see(), self._params[key][0]
        if see is not None and param.requires_grad:
            see(param, gradient)

    def remove(self) -> None:
        for handle in (*self._handles, *self._node_handles.values()):
            handle.remove()
        self._handles.clear()
        self._node_handles.clear()


def _hook_for(key: int, weak_taps: weakref.ref[Taps], node_handles: dict[Any, Any]) -> Callable[[Any], None]:
    """A hook on the tensor may precede the script's own, and also runs for autograd.grad. One on its node does neither.

    That node is hooked only once it runs: one that is made or kept ahead remembers the wrong stream or ZeRO-3's shape.
    """

    def on_node(gradients: tuple[Any, ...]) -> None:
        if (taps := weak_taps()) is not None:
            taps._hand_on(key, gradients[0])

    def on_tensor(gradient: Any) -> None:
        if (earlier := node_handles.pop(key, None)) is not None:
            earlier.remove()
        if (node := torch._C._current_autograd_node()) is not None:
            node_handles[key] = node.register_prehook(on_node)

    return on_tensor
