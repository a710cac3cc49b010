"""The user's own optimizer: whether it can step a part of a flat tensor, and making it do so."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .lazy import torch
from .shadow import shadowed

Span = tuple[int, int]  # start and end, in a flat tensor

# Each updates an element from that element alone, in place, and keeps no other number than the count of steps.
# They are known by their step(), so a subclass that replaces it is not taken for one of them.
_ELEMENTWISE = {
    "torch": {"SGD", "Adam", "AdamW", "Adamax", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop"},
    "deepspeed": {"FusedAdam", "DeepSpeedCPUAdam", "FusedLion", "DeepSpeedCPULion", "DeepSpeedCPUAdagrad"},
}


def _step_function(inner: Any) -> Any:
    return inspect.unwrap(type(inner).step)


def steps_elementwise(inner: Any) -> bool:
    step = _step_function(inner)
    return (
        step.__qualname__.removesuffix(".step") in _ELEMENTWISE.get(step.__module__.partition(".")[0], ())
        # With dampening, SGD's first step is unlike one that starts from a momentum of zero.
        and not any(group.get("dampening") for group in inner.param_groups)
        # A user's hook expects the tensors that it knows.
        and not any(vars(inner).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post"))
    )


def moves_without_gradient(inner: Any, momentum_counts: bool = True) -> bool:
    """Whether a step on a gradient of 0 leaves a trace. Only plain SGD is known not to."""
    keys = ("weight_decay", "momentum")[: 1 + momentum_counts]
    is_sgd = _step_function(inner).__qualname__ == "SGD.step"
    return not is_sgd or any(group.get(key) for group in inner.param_groups for key in keys)


def is_per_element(value: object, master: Any) -> bool:
    return getattr(value, "shape", None) == master.shape


def make_first_state(inner: Any, group: dict[str, Any], master: Any) -> None:
    """For an elementwise optimizer: what it starts from, learnt from a step of a few zeros that no scheduler sees."""
    if inner.state.get(master):
        return
    probe = master.detach().new_zeros(2)
    probe.grad = torch.zeros_like(probe)
    states: dict[Any, dict[str, Any]] = defaultdict(dict)
    with shadowed(inner, param_groups=[{**group, "params": [probe]}], state=states), torch.no_grad():
        _step_function(inner)(inner)
    for key, value in states[probe].items():
        if is_per_element(value, probe):
            inner.state[master][key] = value[0].expand_as(master).clone(memory_format=torch.contiguous_format)
        elif value is not None:
            inner.state[master][key] = value * 0  # the count of steps


@contextmanager
def stepping_only(inner: Any, group: dict[str, Any], master: Any, spans: Sequence[Span]) -> Iterator[None]:
    """Inside, an elementwise optimizer sees views of these spans in place of the master, and of its state."""
    state = inner.state.get(master, {})
    views = [master.detach()[start:end] for start, end in spans]
    for view, (start, end) in zip(views, spans):
        view.grad = master.grad[start:end]
        inner.state[view] = {
            key: value[start:end]
            if is_per_element(value, master)
            else value.clone()
            if torch.is_tensor(value)
            else value
            for key, value in state.items()
        }
    params = group["params"]
    group["params"] = [each for param in params for each in (views if param is master else [param])]
    try:
        yield
    finally:
        group["params"] = params
        *_, stepped = (inner.state.pop(view) for view in views)  # FusedAdam counts on a group's last tensor alone
        state.update({key: stepped[key] for key, value in state.items() if not is_per_element(value, master)})
