"""Keeps what it takes to run a step's forwards and backwards again. It reads nothing from the device."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..compat.hooks import Call, Hooks, points
from ..compat.hooks.calls import Backward, Forward
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Run
from ..settings import SECOND_RUN, Settings
from ..step import Listener, Phase, Step
from ..utils.forward_state import ForwardState
from ..utils.gradient_hook import GradientHook
from ..utils.graph import metadata_of
from ..utils.lazy import accelerator, torch
from ..utils.tensors import are_stand_ins, dense_tensors_in
from ..utils.types import Module, Tensor
from .base import Callback
from .model_state import PLAIN_TYPES, ModelState
from .probe import tensors_in
from .sandbox import Declined

MOST_BYTES = 2**24
_BYTES_OF_STATE, _BYTES_OF_VALUE = 2**15, 64  # These are roughly what the random states and a Python value take.
_MOST_NODES = 1000  # A loss's own graph is followed this far.


def mapped(value: Any, change: Callable[[Any], object]) -> Any:
    """Rebuilds plain lists, tuples and dicts, with everything else in them changed."""
    if type(value) is dict:
        return {key: mapped(each, change) for key, each in value.items()}
    return type(value)(mapped(each, change) for each in value) if type(value) in (list, tuple) else change(value)


def setup_of(model: Module) -> object:
    """Lightning and TRL give the model another forward for the length of a call."""
    return model.training, model.forward


def trained_outputs(result: object) -> list[Tensor]:
    return [each for each in tensors_in(result) if each.grad_fn is not None]


@dataclass
class Input:
    values: Tensor
    is_on_host: bool
    requires_grad: bool

    def fresh(self) -> Tensor:
        device = "cpu" if self.is_on_host else accelerator().current_device_name()
        return self.values.to(device, copy=True).requires_grad_(self.requires_grad).clone()


def values_of(value: object) -> Tensor | None:
    return value.values if isinstance(value, Input) else None


@dataclass
class Output:
    shape: tuple[int, ...]
    peak: Tensor  # This is its largest value, or NaN.
    gradient: Tensor | None = None  # If it is too large, only the largest values along its last dimension are kept.


@dataclass
class KeptForward:
    inputs: Any  # These are (args, kwargs), with an Input for each tensor.
    state: ForwardState
    setup: object = None
    micro_batch: int = 0  # It is 0 until a backward has reached it.
    outputs: list[Output] = field(default_factory=list)

    def has_inputs_of(self, other: KeptForward) -> bool:
        own, others = (list(dense_tensors_in(mapped(it.inputs, values_of))) for it in (self, other))
        return len(own) == len(others) and all(a.device == b.device and a.equal(b) for a, b in zip(own, others))


@dataclass
class KeptStep:
    forwards: list[KeptForward] = field(default_factory=list)
    # For each backward, this has the largest value in the first weight's gradient, before the ranks' are mixed.
    gradient_peaks: dict[int, Tensor] = field(default_factory=dict)
    backwards: int = 0
    room: int = MOST_BYTES
    gap: str = ""  # It says why a forward is missing.
    is_partial: bool = False  # Some gradient has reached the weights past the model's outputs.
    has_late_hooks: bool = False  # A hook was made between a forward and its backward, perhaps on an activation.
    has_varied: bool = False  # Some forward has found the model in another state than the one before it.

    def used_forwards(self) -> list[tuple[int, KeptForward]]:
        """Returns them with their micro-batches. Without engine.backward(), each forward counts as one."""
        if not self.backwards:
            return list(enumerate(self.forwards, 1))
        return [(each.micro_batch, each) for each in self.forwards if each.micro_batch]

    def take_room(self, size: int) -> bool:
        fits = size <= self.room
        self.room -= size if fits else 0
        return fits


class StepForwards(Callback):
    """Copies each training forward's inputs, and the gradients that come back to its outputs, up to MOST_BYTES."""

    subject = "The record of a step's inputs"

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(adapter, run, settings)
        self.finished, self._step = KeptStep(), KeptStep()  # The first lasts until the next forward.
        self._own = set(map(id, adapter.engine.model.parameters()))
        self._hooks_made = 0  # torch had numbered so many hooks when the latest forward ended.

    @cached_property
    def model_state(self) -> ModelState:
        return ModelState(self.adapter.engine.model)

    @property
    def obstacle(self) -> str:
        """Says why no step of this run can be run again, or is empty. It is the same on every rank."""
        run, settings = self.run, self.settings
        if settings.observe or SECOND_RUN in settings.disable:
            return "the second run is off"
        if run.pipeline or run.tensor_parallel or run.sequence_parallel or run.moe:
            return "no step is run again under pipeline, tensor, sequence or expert parallelism"
        if run.quantizes_weights:
            return "no step is run again with ZeRO++'s quantized weights"
        return ""

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.RECORDED: self._finish_step}

    def outer_hooks(self) -> Hooks:
        if self.run.pipeline or (self.obstacle and not self.settings.capture):
            return ()
        return [
            points.FORWARD.on(self._around_forward),
            points.BACKWARD.on(self._around_backward),
            points.DROP_SUMS.on(self.observing(self._forget)),
        ]

    def detach(self) -> None:
        self.finished, self._step = KeptStep(), KeptStep()

    def _finish_step(self, step: Step) -> None:
        self.finished, self._step = self._step, KeptStep()

    def _forget(self, drop: Call) -> None:
        if self.adapter.step.phase is Phase.BACKWARD:
            step = self._step
            step.forwards = [each for each in step.forwards if not each.micro_batch]
            step.gradient_peaks, step.backwards = {}, 0

    def _around_forward(self, forward: Forward, adapter: OptimizerAdapter) -> object:
        kept = self.run_local(self._keep_inputs, forward) if torch.is_grad_enabled() else None
        result = forward.proceed()
        if kept is not None:
            self.run_local(self._keep_outputs, kept, result)
        return result

    def _keep_inputs(self, forward: Forward) -> KeptForward | None:
        step, self.finished = self._step, KeptStep()

        def copied(value: Any) -> object:
            is_tensor = torch.is_tensor(value) and next(dense_tensors_in(value), None) is value
            if not (is_tensor or type(value) in PLAIN_TYPES):
                raise Declined(f"an input of the type {type(value).__name__} is not copied")
            if not step.take_room(_BYTES_OF_VALUE + (value.nbytes if is_tensor else len(str(value)))):
                raise Declined(f"the step's inputs take more than {MOST_BYTES // 2**20} MiB")
            step.is_partial |= is_tensor and value.grad_fn is not None
            return Input(value.detach().clone(), value.is_cpu, value.requires_grad) if is_tensor else value

        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if step.gap or is_captured or are_stand_ins():
            return None
        try:
            step.has_varied |= self.model_state.has_changed()
            step.room -= _BYTES_OF_STATE
            copied(None)  # This stops a script whose forwards have no inputs at the limit too.
            return KeptForward(mapped(forward.inputs, copied), ForwardState(accelerator().device_name()))
        except Declined as reason:
            step.gap = str(reason)
            return None

    def _keep_outputs(self, kept: KeptForward, result: object) -> None:
        for tensor in trained_outputs(result):
            assert tensor.grad_fn is not None
            kept.outputs.append(Output(tuple(tensor.shape), tensor.detach().amax()))
            # The script may keep the graph for good, as in a running sum of losses.
            mark = weakref.ref(kept), len(kept.outputs) - 1
            metadata_of(tensor.grad_fn).setdefault(id(self), {})[tensor.output_nr] = mark
        kept.setup = setup_of(self.adapter.engine.model)
        self._step.forwards.append(kept)
        self._hooks_made = torch.utils.hooks.RemovableHandle.next_id

    def _around_backward(self, backward: Backward, adapter: OptimizerAdapter) -> object:
        undo: list[Callable[[], None]] = []
        reached = self.run_local(self._follow_loss, backward.loss, undo)
        try:
            result = backward.proceed()
        finally:
            for remove in undo:
                remove()
        self._step.backwards += 1  # A discarded sum is dropped during the backward, so the number is known only now.
        for kept in reached or ():
            kept.micro_batch = kept.micro_batch or self._step.backwards
        return result

    def _follow_loss(self, loss: Tensor, undo: list[Callable[[], None]]) -> list[KeptForward]:
        """Hooks the outputs that the loss is made of. One that only feeds another, as logits do, is left alone."""
        step, reached = self._step, []
        if not step.forwards or not torch.is_tensor(loss):
            return []
        step.has_late_hooks |= torch.utils.hooks.RemovableHandle.next_id != self._hooks_made
        edges = [(loss.grad_fn, loss.output_nr)]
        seen = set(edges)
        for node, number in itertools.islice((edge for edge in edges if edge[0] is not None), _MOST_NODES):
            assert node is not None
            mark = metadata_of(node).get(id(self), {}).get(number)
            if mark is not None and (kept := mark[0]()) is not None:
                reached.append(kept)
                undo.append(node.register_prehook(self._hook_for(kept.outputs[mark[1]], number)).remove)
            else:
                step.is_partial |= id(getattr(node, "variable", None)) in self._own
                edges += [edge for edge in dict.fromkeys(node.next_functions) if edge not in seen]
                seen.update(node.next_functions)
        step.is_partial |= len(edges) > _MOST_NODES
        first = next((each for each in self.adapter.engine.model.parameters() if each.requires_grad), None)
        if first is not None and reached:
            undo.append(GradientHook(first, lambda gradient: self.run_local(self._keep_peak, gradient)).remove)
        return reached

    def _hook_for(self, output: Output, number: int) -> Callable[[Any], None]:
        return lambda gradients: self.run_local(self._keep_gradient, output, gradients[number])

    def _keep_gradient(self, output: Output, gradient: Tensor | None) -> None:
        for each in tensors_in(gradient):
            if output.gradient is not None and output.gradient.shape == each.shape:
                output.gradient += each.detach()
            elif self._step.take_room(each.nbytes):
                output.gradient = each.detach().clone()
            else:
                fits = each.dim() and self._step.take_room(each.nbytes // each.shape[-1])
                output.gradient = each.detach().amax(-1, keepdim=True) if fits else each.detach().amax()

    def _keep_peak(self, gradient: Tensor) -> None:
        """A NaN anywhere in the backward's chain ends up in the first weight."""
        for each in tensors_in(gradient):
            self._step.gradient_peaks[self._step.backwards + 1] = each.detach().amax()
