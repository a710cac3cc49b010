"""Finds the first place in a model at which a value stops being finite. It is attached only after a bad step."""

from __future__ import annotations

import functools
import math
from typing import Any

from ..compat.lazy import torch
from ..compat.parallel import LARGEST_NORM, as_floats
from .watcher import ModelProbe, describe_module, tensors_in


class NanTrace(ModelProbe):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # In order of time: the place, its largest value (still on the device), and the bound for that.
        self._events: list[tuple[str, Any, float]] = []
        self.handles.append(model.register_forward_pre_hook(self._see_input))
        for name, module in model.named_modules():
            self.after_forward(name, module, self._see_forward)
            for own_name, param in module.named_parameters(recurse=False):
                if param.requires_grad:
                    place = [f"the backward of {describe_module(name, module)}, in the gradient of its {own_name}"]
                    self.handles.append(param.register_hook(functools.partial(self._see_gradient, place)))

    def first_bad_place(self) -> str | None:
        largest = as_floats([value for _, value, _ in self._events])
        return next((place for (place, _, bound), value in zip(self._events, largest) if not value < bound), None)

    def clear(self) -> None:
        self._events.clear()

    def _see_values(self, place: str, values: object) -> None:
        # -inf is how masks are written, so only NaN and +inf count.
        self._events += [(place, tensor.detach().max().float(), math.inf) for tensor in tensors_in(values)]

    def _see_input(self, model: Any, inputs: object) -> None:
        if self.in_training_forward:
            self._see_values("the model's input", inputs)

    def _see_forward(self, name: str, module: Any, inputs: object, output: object) -> None:
        module_text = describe_module(name, module)
        if next(module.children(), None) is None:
            self._see_values(f"the code that feeds {module_text}", inputs)
        self._see_values(f"the forward of {module_text}", output)
        for tensor in tensors_in(inputs):
            self._follow_gradient(tensor, f"the backward of {module_text}", consumed=True)
        for tensor in tensors_in(output):
            self._follow_gradient(tensor, f"the backward of the code after {module_text}", consumed=False)

    def _follow_gradient(self, tensor: Any, text: str, consumed: bool) -> None:
        """A tensor's gradient comes from the innermost module that took it in, if any did."""
        if tensor.grad_fn is None:
            return
        place = tensor.grad_fn.metadata.setdefault(("ds_gradfix", tensor.output_nr), [])
        if not place:
            place.append(text)
            tensor.register_hook(functools.partial(self._see_gradient, place))
        if consumed and len(place) == 1:
            place.append(text)

    def _see_gradient(self, place: list[str], gradient: Any) -> None:
        for tensor in tensors_in(gradient):
            self._events.append((place[-1], torch.linalg.vector_norm(tensor.detach(), math.inf).float(), LARGEST_NORM))
