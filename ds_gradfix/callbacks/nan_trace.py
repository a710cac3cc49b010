"""Finds the first place in a model at which a value stops being finite."""

from __future__ import annotations

import math

from ..compat.parallel import LARGEST_NORM
from ..terminal import inert
from ..utils.lazy import torch
from ..utils.naming import describe_module
from ..utils.tensors import as_floats
from ..utils.types import Module, Tensor
from .base import RunLocal
from .probe import ModelProbe, tensors_in

_FORWARD_BEGINS = "a forward begins"
_MOST_EVENTS = 10**6  # A script may run forwards without ever stepping.


class NanTrace(ModelProbe):
    """Logs the largest value of each activation and gradient. It is slow, so it is attached only after a bad step."""

    def __init__(self, model: Module, run_local: RunLocal, is_pipeline: bool) -> None:
        super().__init__(model, run_local)
        self._is_pipeline = is_pipeline
        # Each event has a place, its largest value (still on the device), and the bound that this must stay below.
        self._events: list[tuple[str, Tensor | float, float]] = []

    def attach(self) -> None:
        for name, module in self.modules.items():
            self.after_forward(name, self._see_forward)
            for own_name, param in module.named_parameters(recurse=False):
                place = [f"the backward of {describe_module(name, module)}, in the gradient of its {inert(own_name)}"]
                self.on_gradient(param, self._see_gradient, place)

    def enter(self, inputs: object) -> None:
        if len(self._events) > _MOST_EVENTS:
            self.clear()
        super().enter(inputs)
        self._events.append((_FORWARD_BEGINS, 0.0, math.inf))
        self.as_hook(self._see_values, "the model's input")(inputs)

    def first_bad_place(self) -> str | None:
        largest = as_floats([value for _, value, _ in self._events])
        first = next((index for index, event in enumerate(self._events) if not largest[index] < event[2]), None)
        if first is None:
            return None
        if self.forwards <= 1 or self._is_pipeline:  # A pipeline's backwards lag behind its forwards.
            return self._events[first][0]
        forward = sum(place == _FORWARD_BEGINS for place, _, _ in self._events[: first + 1])
        return f"{self._events[first][0]}, in forward {forward} of the step"

    def clear(self) -> None:
        self._events, self.forwards = [], 0

    def _see_values(self, place: str, values: object) -> None:
        # -inf is how masks are written, so only NaN and +inf count.
        self._events += [(place, tensor.detach().amax().float(), math.inf) for tensor in tensors_in(values)]

    def _see_forward(self, name: str, module: Module, inputs: object, output: object) -> None:
        module_text = describe_module(name, module)
        if next(module.children(), None) is None:
            self._see_values(f"the code that feeds {module_text}", inputs)
        self._see_values(f"the forward of {module_text}", output)
        for tensor in tensors_in(inputs):
            self._follow_gradient(tensor, f"the backward of {module_text}", consumed=True)
        for tensor in tensors_in(output):
            self._follow_gradient(tensor, f"the backward of the code after {module_text}", consumed=False)

    def _follow_gradient(self, tensor: Tensor, text: str, consumed: bool) -> None:
        """A tensor's gradient comes from the innermost module that took it in, if any did."""
        if tensor.grad_fn is None:
            return
        metadata = tensor.grad_fn.metadata
        assert isinstance(metadata, dict)  # torch's annotations call it a method.
        place = metadata.setdefault(("ds_gradfix", tensor.output_nr), [])
        if not place:
            place.append(text)
            tensor.register_hook(self.as_hook(self._see_gradient, place))
        if consumed and len(place) == 1:
            place.append(text)

    def _see_gradient(self, place: list[str], gradient: object) -> None:
        for tensor in tensors_in(gradient):
            self._events.append((place[-1], torch.linalg.vector_norm(tensor.detach(), math.inf).float(), LARGEST_NORM))
