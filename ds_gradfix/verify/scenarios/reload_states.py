from __future__ import annotations

from ...utils.lazy import torch
from ...utils.shadow import shadowed
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import measured


def offload_and_reload(case: Case) -> Measured:
    from deepspeed.ops.adam import fused_adam
    from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum

    model = probe.make_model((10,), (10,))
    engine = probe.build(case, model, torch.optim.SGD(probe.one_group_each(model)[::-1]))
    probe.train(engine, [1.0, 4.0])
    with shadowed(fused_adam, FusedAdam=torch.optim.SGD):  # offload_states() accepts only that class.
        engine.offload_states(include=[OffloadStateTypeEnum.lp_params], pin_memory=False)
    engine.reload_states()
    return engine, -probe.read(engine), torch.tensor([1.0, 2.0]).repeat_interleave(10), case.tolerance


SCENARIOS = [measured("reload-states", "groups", offload_and_reload, Case(stage=3), ">=0.15.2")]
