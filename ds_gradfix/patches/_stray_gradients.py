"""Keeps track of ZeRO-1/2's gradients from a backward that has bypassed the engine, as in a GAN or a saliency map."""

from __future__ import annotations

from collections.abc import Container

from ..compat.optimizers.zero12 import Zero12Adapter
from ..errors import GradfixError
from ..utils.naming import grouped
from ..utils.tensors import any_nonzero
from ..utils.types import Tensor
from ._held_gradients import MOST_BYTES


class Strays:
    """They stay in their parameters, where the script can discard them, and where a later reduction finds them.

    So one rank may make such a backward alone. ZeRO-2 is meant to free its gradients, though. Once they would fill
    its bucket, they are reduced as on stock, and can no longer be discarded.
    """

    def __init__(self) -> None:
        self.held: dict[Tensor, None] = {}  # They are in the order of their arrival.
        self.are_reduced = False
        self._elements = 0
        self._sealed: set[Tensor] = set()  # A further gradient would make a wrong sum with theirs.

    def hold(self, param: Tensor, adapter: Zero12Adapter) -> list[Tensor]:
        """Returns all that were held if they have become too many, and else none."""
        if param not in self.held:
            self.held[param] = None
            self._elements += param.numel()
        room = max(adapter.bucket_size, MOST_BYTES // param.element_size())
        if self._elements <= room or not adapter.frees_gradients:
            return []
        held, self.held, self.are_reduced = self.held, {}, True
        return [each for each in held if adapter.gradient_of(each) is not None]

    def seal(self, param: Tensor) -> None:
        self._sealed.add(param)

    def before_scaled_backward(self, adapter: Zero12Adapter) -> None:
        """Those that are still there lack the loss scale."""
        if self.held and adapter.loss_scale != 1:
            gradients = ((param, adapter.gradient_of(param)) for param in self.held)
            self._sealed.update(param for param, each in gradients if each is not None and any_nonzero(each))

    def discard(self, adapter: Zero12Adapter) -> None:
        for param in self.held:
            adapter.take_gradient(param)
        self.held, self._elements = {}, 0

    def refuse_to_mix(self, param: Tensor, adapter: Zero12Adapter) -> None:
        """Stock fails here too, with an error of its own."""
        if self._sealed and param in self._sealed:
            why = "ZeRO-2 has already reduced it" if self.are_reduced else "it lacks the loss scale"
            raise _refusal({param}, f"a second one cannot be added, as {why}", adapter)

    def refuse_unreduced(self, adapter: Zero12Adapter) -> None:
        left = {param for param in self.held if adapter.gradient_of(param) is not None}
        self.held, self._elements = {}, 0
        if left:
            raise _refusal(left, "ZeRO has not reduced it", adapter)


def _refusal(params: Container[Tensor], problem: str, adapter: Zero12Adapter) -> GradfixError:
    names = grouped(name for name, param in adapter.engine.model.named_parameters() if param in params)
    return GradfixError(
        f"A backward that bypassed the engine has given a gradient to {names}, and {problem}. "
        "Add that loss to the one that you pass to engine.backward(), or freeze these parameters for it."
    )
