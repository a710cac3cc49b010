from __future__ import annotations

from math import nan

from ...utils.lazy import torch
from ..replay import probe
from ..replay.case import Case, InjectedFault
from ..replay.closed_form import Measured
from .scenario import measured, on_family


def gradient_set_by_script(case: Case) -> Measured:
    """After the last backward, the script sets the gradient of a layer that this backward has not reached."""
    from deepspeed.utils import safe_set_local_grad

    engine = probe.build(case, model := probe.make_model((10,), (10,)))
    probe.train(engine, [1.0, 8.0])
    engine.backward(engine([1.0]))
    safe_set_local_grad(model.layers[1].weight, torch.full((5,), 0.125, device=engine.device))
    engine.step()
    return engine, -probe.read(engine), torch.tensor([1.0, 0.125]).repeat_interleave(10), case.tolerance


SCENARIOS = [
    measured(
        "stale-gradients",
        "set-by-script",
        gradient_set_by_script,
        Case(stage=3, offload=True, accumulation=2),
        ">=0.15.3",
    ),
    on_family("stale-gradients", "zero2-offload", unused="step", fault=InjectedFault(nan, param="optional.weight")),
    on_family("stale-gradients", "zero3", unused="step"),
    on_family("stale-gradients", "zero3", "first-unused", accumulation=2, unused="first_micro"),
    on_family("stale-gradients", "zero3-offload", "last-unused", accumulation=2, unused="last_micro"),
]
