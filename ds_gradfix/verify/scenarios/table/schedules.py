"""Scenarios for DeepSpeed's learning-rate schedulers."""

from __future__ import annotations

from typing import Any

from ....utils.lazy import torch
from ....utils.types import Tensor
from ...replay import probe
from ...replay.case import Case
from ...replay.closed_form import Measured
from ..scenario import measured


def _rates_used(case: Case, steps: int, own_scheduler: bool = False) -> tuple[Any, Tensor]:
    model = probe.make_model((1,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1) if own_scheduler else None
    engine, weights = probe.build(case, model, optimizer, lr_scheduler=scheduler), [torch.zeros(1)]
    for _ in range(steps):
        probe.train(engine, [-1.0])
        weights.append(probe.read(engine))
    return engine, torch.cat(weights).diff()


def peak_rate(case: Case) -> Measured:
    engine, rates = _rates_used(case, 4, own_scheduler="warmup_max_lr" in case.config["scheduler"]["params"])
    return engine, rates[-1], torch.tensor(0.5), case.tolerance


def stairs(case: Case) -> Measured:
    """Two stairs in eight steps leave at most three learning rates, and stock has a new one at every step."""
    engine, rates = _rates_used(case, 8)
    return engine, torch.tensor(max(3.0, float(len(rates.round(decimals=3).unique())))), torch.tensor(3.0), 0.0


def _with(kind: str, **params: object) -> Case:
    return Case(config={"scheduler": {"type": kind, "params": params}})


_CYCLE = dict(cycle_min_lr=0.1, cycle_max_lr=0.5, cycle_first_step_size=8, cycle_momentum=False)

SCENARIOS = [
    measured("default-max-rate", "decay", peak_rate, _with("WarmupDecayLR", warmup_num_steps=2, total_num_steps=10)),
    measured("default-max-rate", "warmup", peak_rate, _with("WarmupLR", warmup_num_steps=2), proves="without decay"),
    measured("two-schedulers", "plain", peak_rate, _with("WarmupLR", warmup_num_steps=2, warmup_max_lr=0.1)),
    measured("onecycle-stairs", "plain", stairs, _with("OneCycle", **_CYCLE, cycle_first_stair_count=2)),
]
