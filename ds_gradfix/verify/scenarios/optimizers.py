"""Scenarios for particular optimizers: Muon, CPU Adam and LAMB."""

from dataclasses import replace
from math import nan
from typing import Any

from ...utils.lazy import torch
from ...utils.types import Tensor
from ..harness.ranks import scratch_folder
from ..replay import muon, probe
from ..replay.case import Case, InjectedFault
from ..replay.closed_form import WHOLE_GRADIENTS, Measured
from .scenario import Scenario, measured

_SHAPES = ((10,), (10,))


def lamb_like(case: Case) -> Measured:
    class Lamb(torch.optim.SGD):
        """As in LAMB, the size of each tensor's step does not depend on that of its gradient."""

        def step(self, closure: Any = None) -> Any:
            for param in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
                param.data -= param.grad / (param.grad.norm() + 1e-9)

    model = probe.make_model((4,), (16,))
    probe.train(engine := probe.build(case, model, Lamb(model.parameters(), lr=1)), [1.0, 1.0])
    return engine, -probe.read(engine), torch.tensor([0.5] * 4 + [0.25] * 16), case.tolerance


def amsgrad(case: Case) -> Measured:
    steps, how = ([8.0, 8.0], [0.1, 0.1], [0.1, 0.1]), dict(betas=(0.0, 0.1), amsgrad=True)
    with probe.cpu_adam() as adam:
        model = probe.make_model(*_SHAPES)
        probe.train(engine := probe.build(case, model, adam(probe.one_group_each(model), **how)), *steps)
    return engine, probe.read(engine), probe.plain_adam(_SHAPES, steps, **how), case.tolerance


def state_after_resume(case: Case) -> Measured:
    def built() -> Any:
        model = probe.make_model(*_SHAPES)
        return probe.build(case, model, adam(model.parameters()))

    def momentum(engine: Any) -> Tensor:
        return torch.cat([state["exp_avg"].float() for state in engine.optimizer.optimizer.state.values()])

    with probe.cpu_adam() as adam:
        probe.train(first := built(), [1.0, 3.0])
        first.save_checkpoint(str(scratch_folder()))
        (engine := built()).load_checkpoint(str(scratch_folder()))
    return engine, momentum(engine), momentum(first), 0.0


def muon_under_zero_init(case: Case) -> Measured:
    import deepspeed

    torch._dynamo.config.disable = True
    with deepspeed.zero.Init(config_dict_or_path=case.deepspeed_config(), dtype=torch.float32):
        model = probe.make_model(*muon.SHAPES)
    muon.train(case, engine := probe.build(case, model), range(case.steps))
    return engine, probe.read(engine), muon.reference(case), muon.TOLERANCE


def muon_with_groups(case: Case) -> Measured:
    torch._dynamo.config.disable = True
    groups = probe.one_group_each(model := probe.make_model(*muon.SHAPES))
    rates = tuple(group["lr"] for group in groups)
    muon.train(case, engine := probe.build(case, model, model_parameters=groups), range(case.steps))
    return engine, probe.read(engine), muon.reference(case, rates), muon.TOLERANCE


def _muon_scenario(patch: str, name: str, proves: str = "", **changes: Any) -> Scenario:
    case = replace(_MUON, **changes)
    releases = muon.HAS_MUON_UNDER_ZERO3 if case.stage == 3 else muon.HAS_MUON
    return measured(patch, name, muon.measure, case, releases, proves)


_MUON = Case(stage=2, zero=WHOLE_GRADIENTS, config=muon.CONFIG)
_ONE_STEP = replace(_MUON, steps=1)
_WIDE = replace(_MUON, stage=1, precision="bf16", accumulation_dtype="fp32")
_BF16_MASTERS = Case(stage=2, offload=True, config={"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}})

SCENARIOS = [
    _muon_scenario("muon-clipping", "zero2", precision="bf16", clip=1.0),
    _muon_scenario("muon-clipping", "zero3", precision="bf16", clip=1.0, stage=3, ranks=3),
    _muon_scenario("muon-clipping", "offload", precision="bf16", clip=1.0, offload=True),
    _muon_scenario("muon-scale", "fp16", precision="fp16"),
    _muon_scenario("muon-scale", "zero3", stage=3, accumulation=3),
    _muon_scenario("muon-reduction", "zero2", zero={"reduce_bucket_size": 1000}),
    _muon_scenario("muon-momentum", "zero2", "zero12", precision="bf16", fault=InjectedFault(nan)),
    _muon_scenario("muon-momentum", "zero3", "zero3", precision="bf16", fault=InjectedFault(nan), stage=3),
    _muon_scenario("muon-skipped", "plain", "without zero", stage=0),
    _muon_scenario("muon-skipped", "fp16", "without zero", stage=0, precision="fp16", clip=1.0),
    _muon_scenario("muon-skipped", "offload", "offload", offload=True),
    measured("muon-skipped", "bf16-optimizer", muon.measure, _WIDE, f"{muon.HAS_MUON},!=0.19.7", "bf16"),
    measured("flat-shards", "zero2", lamb_like, Case(stage=2)),
    measured("cpu-adam-amsgrad", "offload", amsgrad, Case(stage=2, offload=True), "<=0.19.7"),  # Later ones refuse it.
    measured("cpu-adam-moments", "resume", state_after_resume, _BF16_MASTERS, ">=0.18.3"),
    measured(
        "muon-zero-init", "zero3", muon_under_zero_init, replace(_ONE_STEP, stage=3), ">=0.18.9", fresh_ranks=True
    ),
    measured("muon-groups", "zero2", muon_with_groups, _ONE_STEP, ">=0.19.2"),
]
