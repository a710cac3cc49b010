"""Scenarios for learning rates and their schedulers."""

from __future__ import annotations

from typing import Any

from ...utils.lazy import accelerator, torch
from ...utils.shadow import shadowed
from ...utils.types import Tensor
from ..harness.ranks import scratch_folder
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import Scenario, measured, on_family

_SHAPES = ((10,), (10,))
_STEPS = ([1.0, 1.0], [-0.2, 0.5], [0.1, -3.0])


def _lr_factor(step: int) -> float:
    return 1 / (1 + step)


def scheduled_and_resumed(case: Case) -> Measured:
    """Renames the CPU accelerator, since DeepSpeed takes all on a device named "cpu" for offloaded."""

    def built() -> Any:
        model = probe.make_model(*_SHAPES)
        optimizer = adam(probe.one_group_each(model), eps=1.0)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, _lr_factor)
        with shadowed(accelerator(), _name=accelerator()._name.replace("cpu", "cpu:0")):
            return probe.build(case, model, optimizer, lr_scheduler=schedule)

    with probe.cpu_adam() as adam:
        probe.train(engine := built(), *_STEPS[:2])
        if case.resume_at:
            engine.save_checkpoint(str(scratch_folder()))
            (engine := built()).load_checkpoint(str(scratch_folder()))
        probe.train(engine, _STEPS[2])
    return engine, probe.read(engine), probe.plain_adam(_SHAPES, _STEPS, _lr_factor, eps=1.0), case.tolerance


def _offloading(ratio: float, resume_at: int | None = None) -> Case:
    return Case(stage=3, resume_at=resume_at, zero={"offload_optimizer": {"device": "cpu", "ratio": ratio}})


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
    on_family("warmup-start", "zero2", scheduler="WarmupLR", groups=2, proves="all groups"),
    on_family("warmup-start", "plain", "cosine", scheduler="WarmupCosineLR", groups=2, proves="later groups"),
    Scenario("warmup-groups", "plain", Case(scheduler="inherited", groups=2), (">=0.17.2",)),
    measured("partial-offload", "rate", scheduled_and_resumed, _offloading(0.0)),
    measured("partial-offload", "resume", scheduled_and_resumed, _offloading(0.5, resume_at=2)),
    measured("default-max-rate", "decay", peak_rate, _with("WarmupDecayLR", warmup_num_steps=2, total_num_steps=10)),
    measured("default-max-rate", "warmup", peak_rate, _with("WarmupLR", warmup_num_steps=2), proves="without decay"),
    measured("two-schedulers", "plain", peak_rate, _with("WarmupLR", warmup_num_steps=2, warmup_max_lr=0.1)),
    measured("onecycle-stairs", "plain", stairs, _with("OneCycle", **_CYCLE, cycle_first_stair_count=2)),
]
