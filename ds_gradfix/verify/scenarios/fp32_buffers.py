from __future__ import annotations

from ...utils.lazy import torch
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import measured


def frequencies(case: Case) -> Measured:
    model, wanted = probe.make_model((4,)), 10000 ** -torch.linspace(0, 1, 16)
    model.register_buffer("inv_freq", wanted.clone(), persistent=False)
    return probe.build(case, model), model.inv_freq.float().cpu(), wanted, 0.0


SCENARIOS = [measured("fp32-buffers", "rope", frequencies, Case(stage=2, precision="bf16"))]
