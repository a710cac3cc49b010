"""Scenarios for ZeRO's options, checkpoints and gradient setters."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....utils.lazy import torch
from ...harness.ranks import scratch_folder
from ...replay import attention, checkpoints, probe
from ...replay.case import Case
from ...replay.closed_form import Measured
from ..scenario import measured

_SHAPES = ((9,), (12,))
_STEPS = [[torch.linspace(-1, 2, size) * factor for (size,) in _SHAPES] for factor in (1.0, -0.2, 0.5)]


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


def resumed_adam(case: Case) -> Measured:
    def built(step: int) -> Any:
        model = probe.make_model(*_SHAPES)
        with probe.cpu_adam() as adam:  # Older releases cannot load the step count of torch's Adam, a tensor.
            return probe.build(
                case, model, adam(probe.one_group_each(model), eps=1.0), step, mpu=checkpoints.mpu_for(case)
            )

    probe.train(first := built(0), *_STEPS[:2])
    if case.load == "universal":
        checkpoints.save_universal(first, scratch_folder())
    else:
        first.save_checkpoint(str(scratch_folder()))
    (engine := built(2)).load_checkpoint(str(scratch_folder()))
    probe.train(engine, _STEPS[2])
    return engine, probe.read(engine), probe.plain_adam(_SHAPES, _STEPS, eps=1.0), case.tolerance


def edited_gradient(case: Case) -> Measured:
    """The first micro-batch's gradient is replaced by a small one."""
    from deepspeed.utils import safe_set_local_grad

    engine = probe.build(case, model := probe.make_model((10,)))
    for micro in range(case.accumulation):
        engine.backward(engine([0.0 if micro else 8.0]))
        if not micro:
            safe_set_local_grad(model.layers[0].weight, torch.full((5,), 0.125, device=engine.device))
        engine.step()
    return engine, -probe.read(engine), torch.full((10,), 0.125), case.tolerance


def norm_under_autotp(case: Case) -> Measured:
    import deepspeed

    plain = attention.make_model(with_norm=False)
    with deepspeed.zero.Init(config_dict_or_path=Case(stage=3).deepspeed_config(), dtype=torch.float32):
        model = attention.make_model(with_norm=False)
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(plain.state_dict())
    model.config.base_model_tp_plan = {"layers.*.self_attn.q_proj": "colwise", "layers.*.self_attn.o_proj": "rowwise"}
    engine = probe.build(case, model, model_parameters=None)
    engine.backward(engine(attention.inputs().to(engine.device)))
    engine.step()
    plain(attention.inputs()).backward()
    wanted = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    return engine, torch.tensor(float(engine.get_global_grad_norm())), wanted, case.tolerance


_AUTOTP = {"tensor_parallel": {"autotp_size": 2}, "optimizer": {"type": "SGD", "params": {"lr": 1}}}
_OFFLOAD = Case(stage=3, offload=True)
_FETCH = {"stage3_use_all_reduce_for_fetch_params": True, "stage3_param_persistence_threshold": 0}

SCENARIOS = [
    measured(
        "autotp-norm", "zero-init", norm_under_autotp, Case(stage=3, config=_AUTOTP), ">=0.19.4", fresh_ranks=True
    ),
    measured("all-reduce-fetch", "zero3", fetched_by_all_reduce, Case(stage=3, zero=_FETCH), ">=0.14.3"),
    measured(
        "elastic-offsets",
        "zero2",
        resumed_adam,
        Case(stage=2, offload=True, zero={"elastic_checkpoint": True}),
        "<=0.13.1",
    ),
    measured("universal-step", "zero2", resumed_adam, Case(stage=2, offload=True, load="universal")),
    measured("local-gradient-norm", "offload", edited_gradient, replace(_OFFLOAD, clip=1.0), ">=0.15.3"),
    measured("early-gradient-edit", "offload", edited_gradient, replace(_OFFLOAD, accumulation=2), ">=0.15.3"),
]
