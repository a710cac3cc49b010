"""A model whose gradients the caller chooses, and helpers that train it. Proofs with a closed form use them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Union

from ...utils.lazy import accelerator, torch
from ...utils.shadow import shadowed
from ...utils.types import Module, Optimizer, Tensor
from .case import Case

Gradients = Sequence[Union[Tensor, float]]  # one for each weight. A number stands for all of its elements.


def make_model(*shapes: tuple[int, ...], value: float = 0.0) -> Any:
    """Given a gradient for each weight, the model returns a loss with those gradients, and else its weights."""

    class Layer(torch.nn.Module):
        def __init__(self, shape: tuple[int, ...]) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.full(shape, value))

        def forward(self, gradient: Tensor | None) -> Tensor:
            weight = self.weight.float()
            return weight.flatten().clone() if gradient is None else (weight * gradient.to(weight.device)).sum()

    class Probe(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = torch.nn.ModuleList(map(Layer, shapes))

        def forward(self, gradients: Gradients | None = None) -> Tensor:
            if gradients is None:
                return torch.cat([layer(None) for layer in self.layers])
            first, *others = (layer(torch.as_tensor(gradient)) for layer, gradient in zip(self.layers, gradients))
            return sum(others, first)

    return Probe()


def build(case: Case, model: Module, optimizer: Optimizer | None = None, step: int = 0, **arguments: Any) -> Any:
    """Returns an engine. It uses SGD with a learning rate of 1, unless the caller or the config gives an optimizer."""
    import deepspeed

    if optimizer is None and "optimizer" not in case.config:
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
    arguments.setdefault("model_parameters", list(model.parameters()))
    return deepspeed.initialize(model=model, optimizer=optimizer, config=case.deepspeed_config(step), **arguments)[0]


def one_group_each(model: Module) -> list[dict[str, Any]]:
    return [{"params": [param], "lr": 1 / (1 + index)} for index, param in enumerate(model.parameters())]


def train(engine: Any, *micro_batches: Gradients) -> None:
    for gradients in micro_batches:
        engine.backward(engine(gradients))
        engine.step()


def read(engine: Any) -> Tensor:
    """Returns all weights as one vector, as a forward sees them."""
    with torch.no_grad():
        return engine().cpu()


def rank() -> int:
    return int(torch.distributed.get_rank())


def plain_adam(
    shapes: Sequence[tuple[int, ...]],
    steps: Sequence[Gradients],
    lr_factor: Callable[[int], float] = lambda step: 1,
    /,
    **options: Any,
) -> Tensor:
    """Returns the weights after torch's AdamW has taken these steps from zero, with one group for each weight."""
    model = make_model(*shapes)
    optimizer = torch.optim.AdamW(one_group_each(model), **{"weight_decay": 0.0, **options})
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_factor)
    for gradients in steps:
        model(gradients).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model().detach()


def _adam_kernel(handle: int, step: int, lr: float, beta1: float, beta2: float, eps: float, *others: Tensor) -> None:
    decay, _, weight, gradient, mean, square = others
    mean.lerp_(gradient.to(mean), 1 - beta1)
    square.lerp_(gradient.to(square) ** 2, 1 - beta2)
    weight -= lr * (decay * weight + mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps))


@contextmanager
def cpu_adam() -> Iterator[Any]:
    """Yields DeepSpeedCPUAdam. On CPU ranks, a few lines of torch replace its kernel, which compiles for a minute."""
    from deepspeed.ops.adam import cpu_adam as module

    if accelerator().device_name() != "cpu":
        yield module.DeepSpeedCPUAdam
        return

    def nothing(*arguments: Any) -> bool:
        return False

    names = ("create_adam", "destroy_adam", "adam_copy_supported", "adam_grad_scale_supported")
    kernel = SimpleNamespace(adam_update=_adam_kernel, **dict.fromkeys(names, nothing))
    import cpuinfo  # Its answer takes a second, so it is replaced below.

    with (
        shadowed(module, CPUAdamBuilder=lambda: SimpleNamespace(load=lambda: kernel), get_cpu_info=dict),
        shadowed(cpuinfo, get_cpu_info=dict),
    ):
        yield module.DeepSpeedCPUAdam
