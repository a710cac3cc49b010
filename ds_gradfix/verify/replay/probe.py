"""A model whose gradients the script chooses, and the few calls that drive it. For proofs with a closed form."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from ...utils.lazy import accelerator, torch
from ...utils.shadow import shadowed
from .case import Case


def make_model(*shapes: tuple[int, ...], value: float = 0.0) -> Any:
    """Given a gradient for each weight, it returns a loss that has those. Given none, it returns the weights."""

    class Layer(torch.nn.Module):
        def __init__(self, shape: tuple[int, ...]) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.full(shape, value))

        def forward(self, gradient: Any) -> Any:
            weight = self.weight.float()
            return weight.flatten().clone() if gradient is None else (weight * gradient.to(weight.device)).sum()

    class Probe(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = torch.nn.ModuleList(map(Layer, shapes))

        def forward(self, gradients: Sequence[Any] | None = None) -> Any:
            if gradients is None:
                return torch.cat([layer(None) for layer in self.layers])
            return sum(layer(torch.as_tensor(gradient)) for layer, gradient in zip(self.layers, gradients))

    return Probe()


def build(case: Case, model: Any, optimizer: Any = None, step: int = 0, **arguments: Any) -> Any:
    """With SGD at a rate of 1, unless the script or the config has another optimizer."""
    import deepspeed

    if optimizer is None and "optimizer" not in case.config:
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
    arguments.setdefault("model_parameters", list(model.parameters()))
    return deepspeed.initialize(model=model, optimizer=optimizer, config=case.deepspeed_config(step), **arguments)[0]


def one_group_each(model: Any) -> list[dict[str, Any]]:
    return [{"params": [param], "lr": 1 / (1 + index)} for index, param in enumerate(model.parameters())]


def train(engine: Any, *micro_batches: Sequence[Any]) -> None:
    for gradients in micro_batches:
        engine.backward(engine(gradients))
        engine.step()


def read(engine: Any) -> Any:
    """All weights, end to end, as a forward sees them."""
    with torch.no_grad():
        return engine().cpu()


def rank() -> int:
    return int(torch.distributed.get_rank())


def plain_adam(shapes: Sequence[tuple[int, ...]], steps: Sequence[Sequence[Any]], rates: Any = None, **how: Any) -> Any:
    """Where torch's AdamW takes weights of 0, with one group each, given each step's gradients and rate."""
    model = make_model(*shapes)
    optimizer = torch.optim.AdamW(one_group_each(model), **{"weight_decay": 0.0, **how})
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rates or (lambda step: 1))
    for gradients in steps:
        model(gradients).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model().detach()


def _adam_kernel(_: int, step: int, rate: float, beta1: float, beta2: float, eps: float, *others: Any) -> None:
    decay, _, weight, gradient, mean, square = others
    mean.lerp_(gradient.to(mean), 1 - beta1)
    square.lerp_(gradient.to(square) ** 2, 1 - beta2)
    weight -= rate * (decay * weight + mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps))


@contextmanager
def cpu_adam() -> Iterator[Any]:
    """DeepSpeed's own class. On CPU ranks its kernel, which takes a minute to compile, is a few lines of torch."""
    from deepspeed.ops.adam import cpu_adam as module

    if accelerator().device_name() != "cpu":
        yield module.DeepSpeedCPUAdam
        return

    def nothing(*arguments: Any) -> bool:
        return False

    names = ("create_adam", "destroy_adam", "adam_copy_supported", "adam_grad_scale_supported")
    kernel = SimpleNamespace(adam_update=_adam_kernel, **dict.fromkeys(names, nothing))
    import cpuinfo  # asking it takes a second

    with (
        shadowed(module, CPUAdamBuilder=lambda: SimpleNamespace(load=lambda: kernel), get_cpu_info=dict),
        shadowed(cpuinfo, get_cpu_info=dict),
    ):
        yield module.DeepSpeedCPUAdam
