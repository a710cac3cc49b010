from __future__ import annotations

from typing import Any

from ...utils.lazy import accelerator, torch
from ...utils.shadow import shadowed
from ..harness.ranks import scratch_folder
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import measured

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


SCENARIOS = [
    measured("partial-offload", "rate", scheduled_and_resumed, _offloading(0.0)),
    measured("partial-offload", "resume", scheduled_and_resumed, _offloading(0.5, resume_at=2)),
]
