from __future__ import annotations

from dataclasses import replace

from ...utils.lazy import torch
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import Scenario, measured


def after_zero_init(case: Case) -> Measured:
    """Loads weights as from_pretrained does. The output and the input's gradient show which ones were used."""
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=case.deepspeed_config(), dtype=torch.float32):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Linear(8, 8, bias=False))
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0), torch.no_grad():
        for param in model.parameters():
            param.copy_(torch.eye(8))
    engine = probe.build(case, model)
    inputs = torch.ones(1, 8, device=engine.device, requires_grad=True)
    engine.backward((output := engine(inputs)).sum())
    assert inputs.grad is not None
    return engine, torch.cat([output.detach(), inputs.grad]).flatten().cpu(), torch.ones(16), case.tolerance


_CASE = Case(stage=3, zero={"zero_hpz_partition_size": 2})

SCENARIOS = [
    measured("hpz-stale-copy", "zero-init", after_zero_init, _CASE, ">=0.13.0", fresh_ranks=True),
    Scenario("hpz-stale-copy", "resume", replace(_CASE, resume_at=1, steps=2), (">=0.13.0",)),
]
