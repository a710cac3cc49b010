"""Finds the first place in a model at which a value stops being finite."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Optional

from ..compat.parallel import LARGEST_NORM
from ..terminal import inert
from ..utils.graph import metadata_of
from ..utils.lazy import torch
from ..utils.naming import describe_module
from ..utils.tensors import as_floats, dense_tensors_in
from ..utils.types import Module, Tensor
from .base import RunLocal
from .probe import ModelProbe, tensors_in

_FORWARD_BEGINS = "a forward begins"
_MOST_EVENTS = 10**6  # A script may run forwards without ever stepping.

Place = tuple[str, Optional[str]]  # These are its description, and the name of its module.


class NanTrace(ModelProbe):
    """Logs the largest value of each activation and gradient. It is slow, so it is used only after a bad step."""

    def __init__(self, model: Module, run_local: RunLocal, is_pipeline: bool) -> None:
        super().__init__(model, run_local)
        self._is_pipeline = is_pipeline
        # Each event has a place, its largest value (still on the device), and the bound that this must stay below.
        self._events: list[tuple[str, Tensor | float, float]] = []

    def attach(self) -> None:
        for name, module in self.modules.items():
            self.after_forward(name, self._see_forward)
            for own_name, param in module.named_parameters(recurse=False):
                self.on_gradient(param, self._see_gradient, [self._place_of_weight(name, own_name)])

    def _place_of_weight(self, module: str, name: str) -> Place:
        text = describe_module(module, self.modules[module])
        return f"the backward of {text}, in the gradient of its {inert(name)}", module

    def enter(self, inputs: object) -> None:
        if len(self._events) > _MOST_EVENTS:
            self.clear()
        super().enter(inputs)
        self._events.append((_FORWARD_BEGINS, 0.0, math.inf))
        self.as_hook(self._see_values, ("the model's input", None))(inputs)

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

    def _note(self, place: Place, tensor: Tensor, is_gradient: bool) -> None:
        # -inf is how masks are written, so in the forward only NaN and +inf count.
        largest = torch.linalg.vector_norm(tensor, math.inf) if is_gradient else tensor.amax()
        self._events.append((place[0], largest.float(), LARGEST_NORM if is_gradient else math.inf))

    def _see_values(self, place: Place, values: object) -> None:
        for tensor in tensors_in(values):
            self._note(place, tensor.detach(), is_gradient=False)

    def _see_forward(self, name: str, module: Module, inputs: object, output: object) -> None:
        module_text = describe_module(name, module)
        if next(module.children(), None) is None:
            self._see_values((f"the code that feeds {module_text}", name), inputs)
        self._see_values((f"the forward of {module_text}", name), output)
        for tensor in tensors_in(inputs):
            self._follow_gradient(tensor, (f"the backward of {module_text}", name), consumed=True)
        for tensor in tensors_in(output):
            self._follow_gradient(tensor, (f"the backward of the code after {module_text}", name), consumed=False)

    def _follow_gradient(self, tensor: Tensor, text: Place, consumed: bool) -> None:
        """A tensor's gradient comes from the innermost module that took it in, if any did."""
        if tensor.grad_fn is None:
            return
        place = metadata_of(tensor.grad_fn).setdefault(("ds_gradfix", tensor.output_nr), [])
        if not place:
            place.append(text)
            tensor.register_hook(self.as_hook(self._see_gradient, place))
        if consumed and len(place) == 1:
            place.append(text)

    def _see_gradient(self, place: list[Place], gradient: object) -> None:
        for tensor in tensors_in(gradient):
            self._note(place[-1], tensor.detach(), is_gradient=True)


class FirstBadPlace(NanTrace):
    """Traces one second run. It reads each value at once, so that it can also tell the rows and the token."""

    def __init__(self, model: Module, inputs: tuple[object, dict[str, object]]) -> None:
        super().__init__(model, lambda work, *args: work(*args), is_pipeline=False)
        self.modules = dict(model.named_modules())  # Nothing is compiled in a second run.
        batch = next((each for each in dense_tensors_in((inputs[1].get("input_ids"), inputs)) if each.dim()), None)
        has_tokens = batch is not None and batch.dim() == (3 if batch.is_floating_point() else 2)
        self._shape = () if batch is None else tuple(batch.shape[: 1 + has_tokens])
        self._place: Place | None = None
        self._rows: tuple[int, ...] = ()
        self._position: int | None = None
        self._in_input: tuple[str, str | None, tuple[int, ...], int | None] | None = None
        self._inputs: set[int] = set()  # These are addresses.
        self._first_sum: Tensor | None = None
        self.has_bad_gradient = False
        self._names = {module: name for name, module in self.modules.items()}

    def enter(self, inputs: object) -> None:
        super().enter(inputs)
        if self._place is not None:
            self._in_input, self._inputs = self.found(), {each.data_ptr() for each in tensors_in(inputs)}
            self._place, self._rows, self._position = None, (), None

    def found(self) -> tuple[str, str | None, tuple[int, ...], int | None]:
        """A NaN in the input may only mark a missing label, if the first one that the model makes spares its row."""
        if self._in_input and (not self._rows or set(self._in_input[2]) <= set(self._rows)):
            return self._in_input
        return *(self._place or ("the model's output", "")), self._rows, self._position

    def of_loss(self, gradients: Sequence[Tensor]) -> FirstBadPlace:
        self._place = "the loss, while the model's output has no NaN or +inf", None
        self._rows, self._in_input = (), None
        self._see_gradient([self._place], gradients)
        return self

    def see_call(self, module: Module, inputs: object) -> None:
        """What has made a module's inputs is the code of the module around it."""
        if name := self._names.get(module):
            caller = name.rpartition(".")[0]
            while caller and isinstance(self.modules[caller], torch.nn.ModuleList):  # A list has no code of its own.
                caller = caller.rpartition(".")[0]
            self._claim_nodes(caller, inputs)

    def _see_forward(self, name: str, module: Module, inputs: object, output: object) -> None:
        super()._see_forward(name, module, inputs, output)
        self._claim_nodes(name, output)

    def _claim_nodes(self, name: str, values: object) -> None:
        """Several modules may take in one tensor, so only the graph's nodes can tell whose backward is at fault."""
        place = f"the backward of {describe_module(name, self.modules[name])}", name

        def see(gradients: object, _: object) -> None:
            if self._place is None and any(map(self._is_bad_gradient, tensors_in(gradients))):
                self._place = place

        nodes = [each.grad_fn for each in tensors_in(values)]
        for node in nodes:
            if node is not None and id(self) not in metadata_of(node):
                metadata_of(node)[id(self)] = True
                node.register_hook(see)
                nodes += [operand for operand, _ in node.next_functions]

    def see_weight_gradient(self, module: str, name: str, is_first: bool, gradient: Tensor) -> None:
        """The first run has watched the first weight's whole gradient, which may overflow only as a sum of its uses."""
        if is_first and not gradient.is_sparse:
            gradient = self._first_sum = gradient if self._first_sum is None else self._first_sum + gradient
        if any(map(self._is_bad_gradient, tensors_in(gradient))):
            self._place, self.has_bad_gradient = self._place or self._place_of_weight(module, name), True

    def _is_bad_gradient(self, gradient: Tensor) -> bool:
        return not float(torch.linalg.vector_norm(gradient, math.inf)) < LARGEST_NORM

    def _note(self, place: Place, tensor: Tensor, is_gradient: bool) -> None:
        # Selective checkpointing must not count these operators.
        with torch.utils._python_dispatch._disable_current_modes():
            if tensor.data_ptr() in self._inputs and not is_gradient:
                return
            if not self._rows and (self._is_bad_gradient(tensor) if is_gradient else not tensor.amax() < math.inf):
                self._place = self._place or place
                self._locate(~(tensor.abs() < LARGEST_NORM if is_gradient else tensor < math.inf))

    def _locate(self, is_bad: Tensor) -> None:
        """A tensor's first dimensions must be the batch's, or their product."""
        shape = self._shape
        if len(shape) == 2 and (is_bad.shape[:2] == shape or is_bad.shape[:1] == (math.prod(shape),)):
            self._position = int(is_bad.reshape(*shape, -1).any(2).nonzero()[0, 1])
        elif not shape or is_bad.shape[:1] != shape[:1]:
            return
        self._rows = tuple(is_bad.reshape(shape[0], -1).any(1).nonzero().flatten().tolist())
