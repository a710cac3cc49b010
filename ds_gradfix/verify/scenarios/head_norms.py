from __future__ import annotations

from ...utils.lazy import accelerator, torch
from ..replay import attention, probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import measured


def tensor_parallel_step(case: Case) -> Measured:
    import deepspeed

    plain, model, x = attention.make_model(), attention.make_model(), attention.inputs()
    plain(x).backward()
    if accelerator().device_name() == "cpu":  # Older releases use the rank's number as a device.
        accelerator().current_device = lambda: "cpu"
    model = deepspeed.tp_model_init(model, tp_size=2, dtype=torch.float32)
    engine = probe.build(case, model)
    engine.backward(engine(x.to(engine.device)))
    engine.step()
    update = 1 - model.layers[0].self_attn.q_norm.weight.detach().cpu()
    return engine, update, plain.layers[0].self_attn.q_norm.weight.grad, case.tolerance


_CASE = Case(config={"tensor_parallel": {"autotp_size": 2}})

SCENARIOS = [measured("head-norms", "autotp", tensor_parallel_step, _CASE, ">=0.16.4", fresh_ranks=True)]
