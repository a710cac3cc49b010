"""Finds out whether the user's optimizer can step a part of a flat tensor, and makes it do so."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .lazy import torch
from .shadow import shadowed
from .types import Optimizer, Tensor

Span = tuple[int, int]  # A span is a start and an end in a flat tensor.

# These update each element in place and independently of the others. Any other state follows from the step count.
# They are known by their step(), so a subclass that replaces it is not taken for one of them.
_ELEMENTWISE = {
    "torch": {"SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop"},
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
    for key, value in _rewound(states[probe], group, 1).items():
        if is_per_element(value, probe):
            inner.state[master][key] = value[0].expand_as(master).clone(memory_format=torch.contiguous_format)
        elif value is not None:
            inner.state[master][key] = value


def _rewound(state: dict[str, Any], group: dict[str, Any], steps: int) -> dict[str, Any]:
    """Returns the state with a count that is lower by so many steps, and at least 0."""
    if not steps or "step" not in state:
        return state
    count = state["step"] - steps
    changed = {"step": count.clamp(min=0) if torch.is_tensor(count) else max(count, 0)}
    if "mu_product" in state:  # NAdam keeps the product of its momenta so far. A long one is 0 in fp32.
        decays = (0.96 ** ((index + 1) * group["momentum_decay"]) for index in range(min(int(count), 1000)))
        product = math.prod(group["betas"][0] * (1 - decay / 2) for decay in decays)
        changed["mu_product"] = torch.full_like(state["mu_product"], product)
    return {**state, **changed}


@contextmanager
def stepping_only(inner: Optimizer, group: dict[str, Any], master: Tensor, spans: Mapping[Span, int]) -> Iterator[None]:
    """Makes an elementwise optimizer see only these spans of the master weights and of their state.

    Each span comes with the number of steps by which its count is behind the master's.
    """
    assert master.grad is not None
    state = inner.state.get(master, {})
    per_element = {key: value for key, value in state.items() if is_per_element(value, master)}
    others = {key: value for key, value in state.items() if key not in per_element}
    by_lag: dict[int, list[Tensor]] = defaultdict(list)
    for (start, end), lag in spans.items():
        by_lag[lag].append(view := master.detach()[start:end])
        view.grad = master.grad[start:end]
        own = {key: it.clone() if torch.is_tensor(it) else it for key, it in _rewound(others, group, lag).items()}
        inner.state[view] = {**own, **{key: value[start:end] for key, value in per_element.items()}}
    params = group["params"]
    group["params"] = [each for param in params for each in (by_lag.get(0, []) if param is master else [param])]
    # FusedAdam has one count for a group, which it keeps with the group's last tensor.
    lagging = [{**group, "params": views} for lag, views in by_lag.items() if lag]
    try:
        with shadowed(inner, param_groups=[*inner.param_groups, *lagging]):
            yield
    finally:
        group["params"] = params
        last = {lag: [inner.state.pop(view) for view in views][-1] for lag, views in by_lag.items()}
        state.update({key: last[0][key] for key in others} if 0 in last else _rewound(others, group, -1))


def counts_of_fused_adam(inner: Optimizer, group: dict[str, Any]) -> dict[Tensor, int]:
    """FusedAdam counts on a group's last tensor, and leaves the others at 0. Any other number there is their own."""
    counts = {param: inner.state[param]["step"] for param in group["params"] if inner.state.get(param)}
    last = next(reversed(counts.values()), 0)
    return {param: count or last for param, count in counts.items()}


@contextmanager
def counting_each_tensor(inner: Optimizer) -> Iterator[None]:
    """Gives FusedAdam a group for each count. While the counts are equal, its state stays what it would be anyway."""
    counts, parts = [counts_of_fused_adam(inner, group) for group in inner.param_groups], []
    for group, own in zip(inner.param_groups, counts):
        by_count = defaultdict(list)
        for param in (each for each in group["params"] if each.grad is not None):
            count = own.get(param, 0)
            by_count[count].append(param)
            if param in own:
                inner.state[param]["step"] = count
            own[param] = count + 1
        group.setdefault("step", 0)
        parts += [{**group, "params": params, "step": count} for count, params in by_count.items()]
    with shadowed(inner, param_groups=parts):
        yield
    for group, own in zip(inner.param_groups, counts):
        last = next((param for param in reversed(group["params"]) if param in own), None)
        for param, count in own.items():
            inner.state[param]["step"] = count if last is None or param is last or count != own[last] else 0
