"""Scenarios for building an engine, fetching its weights and loading a checkpoint."""

from dataclasses import replace
from typing import Any

from ...utils.lazy import torch
from ...utils.shadow import shadowed
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import CLIP, Scenario, measured, on_family

_ADAM: dict[str, Any] = {"optimizer": "adam", "weight_decay": 0.1}
_HPZ = Case(stage=3, zero={"zero_hpz_partition_size": 2})
_FETCH = {"stage3_use_all_reduce_for_fetch_params": True, "stage3_param_persistence_threshold": 0}
_FEWER_RANKS = Case(stage=3, saved_ranks=3, resume_at=1, steps=2, load="module")


def frequencies(case: Case) -> Measured:
    model, wanted = probe.make_model((4,)), 10000 ** -torch.linspace(0, 1, 16)
    model.register_buffer("inv_freq", wanted.clone(), persistent=False)
    return probe.build(case, model), model.inv_freq.float().cpu(), wanted, 0.0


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


def fetched_by_all_reduce(case: Case) -> Measured:
    """A layer's weight and bias are fetched together, and the weight's last partition is padded."""
    layer = torch.nn.Linear(3, 3)
    torch.nn.init.ones_(layer.weight)
    torch.nn.init.zeros_(layer.bias)
    engine = probe.build(case, torch.nn.Sequential(layer))
    if probe.rank() == 1:
        partitioned: list[Any] = list(layer.parameters())
        for param in partitioned:
            param.ds_tensor[-1] = 100  # This stands for whatever the allocator has left there.
    with torch.no_grad():
        return engine, engine(torch.ones(3, device=engine.device)).cpu(), torch.full((3,), 3.0), case.tolerance


SCENARIOS = [
    *(on_family("init-step", each, proves="fp16 wrappers", **_ADAM) for each in ("fused", "unfused")),
    *(on_family("init-step", each, proves="partitioned", **_ADAM) for each in ("bf16-optimizer", "zero2", "zero3")),
    measured("fp32-buffers", "rope", frequencies, Case(stage=2, precision="bf16")),
    measured("reload-states", "groups", offload_and_reload, Case(stage=3), ">=0.15.2"),
    *(
        on_family("resume-clip-limit", family, clip=1.0, resume_at=2, resume_clip=CLIP)
        for family in ("zero2", "bf16-optimizer", "fused", "unfused")
    ),
    measured("hpz-stale-copy", "zero-init", after_zero_init, _HPZ, ">=0.13.0", fresh_ranks=True),
    Scenario("hpz-stale-copy", "resume", replace(_HPZ, resume_at=1, steps=2), (">=0.13.0",)),
    *(
        on_family("resume-masters", family, proves=proves, resume_at=1, steps=2, load="weights")
        for family, proves in (("unfused", "half"), ("bf16-optimizer", "bf16"), ("zero2", "zero"))
    ),
    on_family("zero3-weights-load", "zero3", "module-only", ranks=2, resume_at=1, steps=2, load="module"),
    on_family("zero3-weights-load", "zero3", "split", ranks=2, tensor_parallel=2, resume_at=1, steps=2, load="module"),
    on_family("zero3-weights-load", "zero3", "tag", ranks=2, resume_at=1, steps=2, load="weights", earlier_tag=True),
    Scenario("zero3-weights-load", "zero3-fewer-ranks", _FEWER_RANKS, ("<=0.19.8",)),  # Later releases refuse it.
    measured("all-reduce-fetch", "zero3", fetched_by_all_reduce, Case(stage=3, zero=_FETCH), ">=0.14.3"),
]
