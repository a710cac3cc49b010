"""The tiny model, its data and its optimizer, in plain PyTorch. Sizes are odd, so partitions cut through tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from ...utils.shadow import shadowed
from .case import MICRO_BATCH, Case

INPUTS, WIDTH, OUTPUTS = 5, 7, 11
EXPERTS = 4
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# This keeps the gradients below 1, where even GradScaler's first scale of 65536 does not overflow fp16.
_LOSS_WEIGHT = 0.1


class Block(nn.Linear):
    def __init__(self, bias: bool = True) -> None:
        super().__init__(WIDTH, WIDTH, bias=bias)
        self.active = True

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.tanh(super().forward(x)) if self.active else x * 1


class WithEmptyParam(Block):
    def __init__(self) -> None:
        super().__init__()
        self.empty = nn.Parameter(torch.zeros(0))


class Mixture(nn.Module):
    """A mixture of experts with top-1 routing, which drops no token."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Block() for _ in range(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = nn.functional.linear(x.float(), self.gate.weight.float()).softmax(1).max(1)
        outputs = torch.stack([expert(x) for expert in self.experts], 1)[torch.arange(len(x)), chosen]
        return x + weights.to(x.dtype)[:, None] * outputs


class Routed(Mixture):
    """A mixture of experts that calls only the chosen ones, so the others get no gradient."""

    def forward(self, x: Tensor) -> Tensor:
        # Neighbouring rows would all choose alike, so each one's own digits pick its expert.
        chosen = (x.detach().float().abs().sum(1) * 3).long() % EXPERTS
        output = x * self.gate(x).sigmoid().mean(1, keepdim=True)
        for index in chosen.unique().tolist():
            output = output + (chosen == index)[:, None] * self.experts[index](x) / 2
        return output


class Branches(nn.Module):
    """A mean over branches, which tensor parallelism splits into one branch per rank."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(Block() for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        return functools.reduce(torch.add, (branch(x) for branch in self.branches)) / len(self.branches)


class Model(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.checkpointing = case.checkpointing
        torch.manual_seed(case.seed)
        self.stem = nn.Linear(INPUTS, WIDTH)
        self.early = Block(bias=False)
        self.optional = Block()
        self.middle = WithEmptyParam() if case.empty_param else Block()
        if case.experts:
            self.mixture: nn.Module = Mixture()
        if case.routed:
            self.routed = Routed()
        if case.tensor_parallel:
            self.sliced: nn.Module = Branches(case.tensor_parallel)
        self.late = Block(bias=False)
        self.head = nn.Linear(WIDTH, OUTPUTS)
        if case.tied:
            self.late.weight = self.early.weight
        self.to(DTYPES[case.precision])
        for layer in case.frozen:
            getattr(self, layer).requires_grad_(False)

    def forward(self, x: Tensor, target: Tensor | None = None) -> Tensor:
        for layer in self.children():
            if self.checkpointing and layer is self.middle and x.requires_grad:
                x = checkpoint(layer, x, use_reentrant=self.checkpointing == "reentrant")
            else:
                x = layer(x)
        return x if target is None else error(x, target)


def error(output: Tensor, target: Tensor) -> Tensor:
    """The last column of the target weights the row."""
    return _LOSS_WEIGHT * ((output.float() - target[:, :-1]).square() * target[:, -1:]).mean()


def batch(case: Case, step: int, micro: int, replica: int, device: str) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(((case.seed * 1000 + step) * 100 + micro) * 100 + replica)
    x = torch.randn(MICRO_BATCH, INPUTS, generator=generator) + 0.5
    target = torch.randn(MICRO_BATCH, OUTPUTS + 1, generator=generator) + 1
    target[:, -1] = step != case.zero_loss_at
    return x.to(device, DTYPES[case.precision]), target.to(device)


def loss_of(case: Case, forward: Callable[..., Tensor], model: Model, x: Tensor, target: Tensor) -> Tensor:
    if case.loss == "inside":
        return forward(x, target)
    if case.loss == "twice":
        with shadowed(model.optional, active=False):
            first = error(forward(x.flip(0)), target)
        return (first + error(forward(x), target)) / 2
    loss = error(forward(x), target)
    return loss + 0.01 * model.head.weight.float().square().sum() if case.loss == "penalty" else loss


def freeze(case: Case, params: Mapping[str, nn.Parameter], step: int, micro: int, after_backward: bool = False) -> None:
    for name, param in params.items():
        layer = name.partition(".")[0]
        if layer in case.frozen_later and layer not in case.frozen:
            param.requires_grad_(not case.is_frozen(step, micro, after_backward))


def inject_fault(
    case: Case, params: Mapping[str, nn.Parameter], step: int, micro: int, replica: int
) -> RemovableHandle | None:
    """Returns the hook's handle, or None if this micro-batch is healthy."""
    fault = case.fault
    if fault is None or step != fault.step:
        return None
    if replica != fault.rank % case.replicas and "experts" not in fault.param:  # An expert serves every rank.
        return None
    param = params.get(fault.param)
    if param is None or not param.requires_grad or fault.micro not in (None, micro):
        return None

    def spoil(gradient: Tensor) -> Tensor:
        spoiled = gradient.float().flatten().clone()
        spoiled[fault.element] = fault.value
        return spoiled.to(gradient.dtype).view_as(gradient)

    return param.register_hook(spoil)


def parameter_groups(case: Case, params: Mapping[str, Tensor], all_names: list[str]) -> list[dict[str, Any]]:
    """`params` may be one rank's share of `all_names`. Each group has its own learning rate."""
    members: dict[int, list[Tensor]] = {}
    for name, param in params.items():
        layer = name.partition(".")[0]
        if case.frozen_group and layer in case.frozen:
            index = 0
        elif name.startswith("mixture.experts"):
            index = case.groups + 1
        else:
            index = 1 + (0 if name.startswith("sliced") else all_names.index(name) % case.groups)
        members.setdefault(index, []).append(param)
    return [{"params": members[index], "lr": 1 / (1 + index / 2)} for index in sorted(members)]


def make_optimizer(case: Case, groups: list[dict[str, Any]], adam: Callable[..., Optimizer] = AdamW) -> Optimizer:
    if case.optimizer == "adam":
        # With the usual small eps, Adam would hide errors of scale.
        return adam(groups, lr=1, betas=(0.5, 0.9), eps=1.0, weight_decay=case.weight_decay)
    momentum = 0.5 if case.optimizer == "momentum" else 0.0
    return SGD(groups, lr=1, momentum=momentum, weight_decay=case.weight_decay)


def edit(name: str, weight: Tensor) -> None:
    """Overwrites some elements of one matrix and all of one vector, in place."""
    if name == "middle.weight":
        weight.view(-1)[::3] = 0.25
    elif name == "head.bias":
        weight.fill_(0.5)
