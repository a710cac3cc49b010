"""Finds out whether the user's optimizer can step a part of a flat tensor, and makes it do so."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .lazy import torch
from .shadow import shadowed
from .types import Optimizer, Tensor

Span = tuple[int, int]  # A span is a start and an end in a flat tensor.

# These update each element in place and independently of the others. Their only other state is the step count.
# They are known by their step(), so a subclass that replaces it is not taken for one of them.
_ELEMENTWISE = {
    "torch": {"SGD", "Adam", "AdamW", "Adamax", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop"},
    "deepspeed": {"FusedAdam", "DeepSpeedCPUAdam", "FusedLion", "DeepSpeedCPULion", "DeepSpeedCPUAdagrad"},
}


def _step_function(inner: Optimizer) -> Callable[..., object]:
    return inspect.unwrap(type(inner).step)


def steps_elementwise(inner: Optimizer) -> bool:
    step = _step_function(inner)
    return (
        step.__qualname__.removesuffix(".step") in _ELEMENTWISE.get(step.__module__.partition(".")[0], ())
        # With dampening, SGD's first step is unlike one that starts from a momentum of zero.
        and not any(group.get("dampening") for group in inner.param_groups)
        # A user's hook expects the tensors that it knows.
        and not any(vars(inner).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post"))
    )


def moves_without_gradient(inner: Optimizer, momentum_counts: bool = True) -> bool:
    """Returns whether a step on a gradient of 0 may change anything. Only plain SGD is known not to."""
    keys = ("weight_decay", "momentum") if momentum_counts else ("weight_decay",)
    is_sgd = _step_function(inner).__qualname__ == "SGD.step"
    return not is_sgd or any(group.get(key) for group in inner.param_groups for key in keys)


def is_per_element(value: object, master: Tensor) -> bool:
    return getattr(value, "shape", None) == master.shape


def make_first_state(inner: Optimizer, group: dict[str, Any], master: Tensor) -> None:
    """Creates an elementwise optimizer's initial state. A step on two zeros, which no scheduler sees, shows it."""
    if inner.state.get(master):
        return
    probe = master.detach().new_zeros(2)
    probe.grad = torch.zeros_like(probe)
    states: dict[Tensor, dict[str, Any]] = defaultdict(dict)
    with shadowed(inner, param_groups=[{**group, "params": [probe]}], state=states), torch.no_grad():
        _step_function(inner)(inner)
    for key, value in states[probe].items():
        if is_per_element(value, probe):
            inner.state[master][key] = value[0].expand_as(master).clone(memory_format=torch.contiguous_format)
        elif value is not None:
            inner.state[master][key] = value * 0  # This is the step count.


@contextmanager
def stepping_only(inner: Optimizer, group: dict[str, Any], master: Tensor, spans: Sequence[Span]) -> Iterator[None]:
    """Makes an elementwise optimizer see only these spans of the master weights and of their state."""
    assert master.grad is not None
    state = inner.state.get(master, {})
    per_element = {key for key, value in state.items() if is_per_element(value, master)}
    views = [master.detach()[start:end] for start, end in spans]
    for view, (start, end) in zip(views, spans):
        view.grad = master.grad[start:end]
        inner.state[view] = {
            key: value[start:end] if key in per_element else value.clone() if torch.is_tensor(value) else value
            for key, value in state.items()
        }
    params = group["params"]
    group["params"] = [each for param in params for each in (views if param is master else [param])]
    try:
        yield
    finally:
        group["params"] = params
        *_, stepped = (inner.state.pop(view) for view in views)  # FusedAdam counts steps on a group's last tensor.
        state.update({key: stepped[key] for key in state if key not in per_element})
