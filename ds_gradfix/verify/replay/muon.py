"""Compares DeepSpeed's Muon, over several steps, with Muon written out from its definition in fp64."""

import math
from typing import Any

from ...utils.lazy import torch
from ...utils.types import Tensor
from . import probe
from .case import Case
from .closed_form import Measured

HAS_MUON, HAS_MUON_UNDER_ZERO3 = ">=0.17.6", ">=0.18.9"
# Older releases run Newton-Schulz in bf16, where right runs measure up to 2.8%. In fp32 they measure up to 0.6%.
TOLERANCE = 0.04
SHAPES = ((12, 12), (16, 6), (7,), (5, 14))  # Partitions cut through them. Adam updates the vector.
LR, BETA, BETAS, EPS = 0.25, 0.5, (0.5, 0.9), 1.0
_SIZES = (1.0, 8.0, 0.5)  # The steps' gradients differ in size, so that clipping changes the momentum.
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # from https://kellerjordan.github.io/posts/muon/
_PARAMS = {"lr": LR, "momentum": BETA, "betas": BETAS, "eps": EPS, "weight_decay": 0.0, "torch_adam": True}
CONFIG = {"optimizer": {"type": "Muon", "params": _PARAMS}}


def _well_conditioned(shape: tuple[int, ...], seed: int) -> Tensor:
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    if len(shape) == 1:
        return noise
    left, _, right = torch.linalg.svd(noise, full_matrices=False)
    return left @ right


def gradients(case: Case, step: int, micro: int, rank: int) -> list[Tensor]:
    """Each rank has a large part of its own, which cancels in the mean."""
    sign = rank - (case.ranks - 1) / 2
    parts = ((2.0, 0), (1.0, 1 + step), (0.2, 10 + micro), (4 * sign, 20))
    terms = ([size * _well_conditioned(shape, seed) for size, seed in parts] for shape in SHAPES)
    return [_SIZES[step] / 16 * sum(others, first) for first, *others in terms]


def _newton_schulz(matrix: Tensor) -> Tensor:
    """Each of its five steps applies the polynomial to the singular values."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = sum(factor * values ** (2 * index + 1) for index, factor in enumerate(_POLYNOMIAL))
    return (left * values) @ right * math.sqrt(max(1, matrix.shape[0] / matrix.shape[1]))


def reference(case: Case, lrs: tuple[float, ...] = (LR,) * len(SHAPES)) -> Tensor:
    weights = [torch.zeros(shape, dtype=torch.float64) for shape in SHAPES]
    momenta = [torch.zeros_like(each) for each in weights]
    adam = torch.optim.AdamW([each for each in weights if each.dim() == 1], lrs[2], BETAS, EPS, 0.0)
    for step in (step for step in range(case.steps) if not (case.fault and case.fault.step == step)):
        terms = [gradients(case, step, micro, rank) for micro in range(case.accumulation) for rank in range(case.ranks)]
        for weight, *own in zip(weights, *terms):
            weight.grad = torch.stack(own).double().mean(0)
        torch.nn.utils.clip_grad_norm_(weights, case.clip or math.inf)
        adam.step()
        for weight, momentum, lr in zip(weights, momenta, lrs):
            if weight.dim() == 2 and weight.grad is not None:
                momentum.lerp_(weight.grad, 1 - BETA)
                weight -= lr * _newton_schulz(weight.grad.lerp(momentum, BETA))
    return torch.cat([each.flatten() for each in weights]).float()


def train(case: Case, engine: Any, steps: range) -> None:
    for step in steps:
        for micro in range(case.accumulation):
            own = gradients(case, step, micro, probe.rank())
            if case.fault and case.fault.step == step and probe.rank() == 0:
                own[0][0, 0] = case.fault.value
            probe.train(engine, own)


def measure(case: Case) -> Measured:
    torch._dynamo.config.disable = True  # Otherwise Muon compiles its kernel, which takes a minute.
    engine = probe.build(case, probe.make_model(*SHAPES))
    train(case, engine, range(case.steps))
    return engine, probe.read(engine), reference(case), TOLERANCE
