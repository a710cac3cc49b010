"""Scenarios for universal-resume."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...compat.lazy import torch
from ..harness.ranks import scratch_folder
from ..replay import checkpoints, probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import Scenario, measured


def buffers(case: Case) -> Measured:
    def built(step: int) -> Any:
        model = probe.make_model((4,), (5,))
        model.register_buffer("statistic", torch.full((3,), 2.0 - step))
        with probe.cpu_adam() as adam:
            return probe.build(case, model, adam(model.parameters()), step, mpu=checkpoints.mpu_for(case))

    probe.train(first := built(0), [1.0, 1.0])
    checkpoints.save_universal(first, scratch_folder())
    (engine := built(1)).load_checkpoint(str(scratch_folder()), checkpoints.UNIVERSAL_TAG)
    return engine, engine.module.statistic.cpu(), torch.full((3,), 2.0), case.tolerance


_CASE = Case(stage=2, optimizer="adam", load="universal")

SCENARIOS = [
    measured("universal-resume", "buffers", buffers, replace(_CASE, offload=True), proves="buffers"),
    Scenario(
        "universal-resume", "groups", replace(_CASE, stage=3, groups=2, resume_at=2), (">=0.18.0",), proves="groups"
    ),
]
