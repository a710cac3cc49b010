"""ZeRO-1/2 reduces gradients as they come, so ranks that have used different experts fill their buckets differently.

We hand over each layer's experts in one fixed order, with zeros for those that this rank has not used.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..compat.hooks import Call, points
from ..compat.hooks.calls import OfParameter
from ..compat.optimizers.adapter import OptimizerAdapter
from ..compat.optimizers.zero12 import Zero12Adapter
from ..run_info import Family, Role, Symptom
from ..utils import routing
from ..utils.lazy import torch
from .patch import EVERY_RELEASE, Affected, Patch


@dataclass(eq=False)
class _Layer:
    order: list[tuple[Any, int]]  # (parameter, group), as a backward usually reaches them
    handed_over: int = 0
    arrived: set[int] = field(default_factory=set)
    backward: int = 0  # that of the latest arrival; reentrant checkpointing nests them

    def is_over(self) -> bool:
        """Asked when another layer's gradient arrives."""
        missing = (param for param, _ in self.order[self.handed_over :] if id(param) not in self.arrived)
        return self.backward == routing.current_backward() and not any(map(routing.is_reached_by_backward, missing))


@dataclass
class _Layers:
    of_parameter: dict[int, _Layer] | None = None
    begun: list[_Layer] = field(default_factory=list)
    waiting: list[_Layer] = field(default_factory=list)
    forwards: int = 0
    handing_over: bool = False


def _find_layers(adapter: Zero12Adapter) -> dict[int, _Layer]:
    groups = {id(param): group for group, params in enumerate(adapter.parameter_groups()) for param in params}
    found: dict[int, _Layer] = {}
    for experts in routing.expert_lists(adapter.engine.model):
        own = [param for param in experts.parameters() if id(param) in groups and id(param) not in found]
        layer = _Layer([(param, groups[id(param)]) for param in reversed(own) if param.numel()])
        found.update({id(param): layer for param, _ in layer.order})
    return found


def count_forward(forward: Call, adapter: OptimizerAdapter) -> object:
    forward.memory(_Layers).forwards += torch.is_grad_enabled()
    return forward.proceed()


def wait_for_turn(add: OfParameter, adapter: Zero12Adapter) -> object:
    layers, key = add.memory(_Layers), id(add.param)
    if layers.handing_over:
        return add.proceed()
    if layers.of_parameter is None:
        layers.of_parameter = _find_layers(adapter)
    layer = layers.of_parameter.get(key)
    for other in [each for each in layers.waiting if each is not layer and each.is_over()]:
        _hand_over(add, other, adapter, whole=True)
    if layer is None or key in layer.arrived:  # DeepSpeed refuses a second gradient in one backward
        return add.proceed()
    if layer.handed_over == len(layer.order):
        # It went with its layer. If a gradient has come after the reduction, DeepSpeed must refuse that too.
        is_lost = routing.current_backward() >= 0 and adapter.key_of(add.param) not in adapter.keys_in_bucket()
        return add.proceed() if is_lost else None
    if not layer.arrived:
        layers.begun.append(layer)
        layers.waiting.append(layer)
    layer.arrived.add(key)
    layer.backward = routing.current_backward()
    # After several forwards, an expert that only the last has used comes long before its layer's turn.
    if layers.forwards <= 1 or len(layer.arrived) == len(layer.order):
        _hand_over(add, layer, adapter, whole=False)
    return None


def _hand_over(call: Call, layer: _Layer, adapter: Zero12Adapter, whole: bool) -> None:
    """As far as the gradients are there, or else all of it."""
    layers = call.memory(_Layers)
    layers.handing_over = True
    try:
        for param, group in layer.order[layer.handed_over :]:
            if id(param) in layer.arrived:
                adapter.queue_for_reduction(param, group)
            elif param.requires_grad and not whole:
                return
            elif param.requires_grad:
                call.acted()
                adapter.queue_for_reduction(param, group)
            layer.handed_over += 1
        layers.waiting.remove(layer)
    finally:
        layers.handing_over = False


def finish_layers(epilogue: Call, adapter: Zero12Adapter) -> object:
    layers = epilogue.memory(_Layers)
    for layer in list(layers.waiting):
        _hand_over(epilogue, layer, adapter, whole=True)
    for layer in layers.begun:
        layer.handed_over, layer.arrived = 0, set()
    layers.begun, layers.forwards = [], 0
    layers.handing_over = True  # other patches may add parameters now
    try:
        return epilogue.proceed()
    finally:
        layers.handing_over = False


PATCH = Patch(
    name="routed-experts",
    summary="Ranks that use different experts average the wrong gradients, or stop on a mismatched collective.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "ZeRO-1/2 and a list of experts, as in transformers' MoE models",
            lambda run: run.family is Family.ZERO12 and run.routed_experts,
            [
                points.FORWARD.on(count_forward),
                points.ADD_TO_BUCKET.on(wait_for_turn),
                points.REDUCE_EPILOGUE.on(finish_layers),
            ],
        ),
    ),
    precondition="a rank's tokens leave an expert out",
    wraps=(Role.ACCUMULATE, Role.RESCALE_REDUCTION),
    symptoms=(Symptom.ORDER, Symptom.OTHER, Symptom.REDUCTION, Symptom.MISSING),
)
