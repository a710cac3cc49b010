from __future__ import annotations

from dataclasses import replace

from ...utils.lazy import torch
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import Scenario, measured, on_family


def through_second_engine(case: Case) -> Measured:
    """The loss passes through another engine, as a generator's does through a GAN's discriminator."""
    second = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.ones_(second.weight)
    second = probe.build(replace(case, accumulation=4), second)
    first = torch.nn.Linear(1, 4, bias=False)
    torch.nn.init.zeros_(first.weight)
    engine = probe.build(case, first)
    for _ in range(case.accumulation):
        engine.backward(second(engine(torch.ones(1, device=engine.device))).sum())
        engine.step()
    return engine, -engine(torch.ones(1, device=engine.device)).detach().cpu(), torch.ones(4), case.tolerance


SCENARIOS = [
    *(on_family("gas-scaling", each, "trainer", accumulation=2, boundaries="trainer") for each in ("plain", "zero3")),
    on_family("gas-scaling", "plain", "penalty", accumulation=3, loss="penalty"),
    on_family("gas-scaling", "pipeline"),
    Scenario("gas-scaling", "no-sync", Case(stage=1, accumulation=2, boundaries="no_sync"), (">=0.16.0",)),
    measured("gas-scaling", "second-engine", through_second_engine, Case(stage=2), ">=0.18.3", "second engine"),
]
