"""Scenarios for the files that a ZeRO-3 run exports."""

from dataclasses import replace
from typing import Any

from ...compat.checkpoints.exports import GATHER_KEY
from ...errors import GradfixError
from ...utils.lazy import torch
from ..frameworks.job import FrameworkJob
from ..harness.ranks import from_all_ranks, scratch_folder
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import measured, under_framework

_FILE = "pytorch_model.bin"
_ONE_STEP = FrameworkJob(stage=3, accumulation=1, micro_batches=1, exports=True)


def _trained(case: Case) -> Any:
    engine = probe.build(case, probe.make_model((9,), (12,)))
    probe.train(engine, [1.0, 1.0])
    return engine


def _in_the_file(engine: Any, case: Case) -> Measured:
    """A weight that the file lacks counts as its initial zero."""
    torch.distributed.barrier()
    path, weights = scratch_folder() / _FILE, torch.zeros(21)
    if path.exists():
        saved = torch.cat(list(torch.load(path, map_location="cpu").values()))
        weights[: len(saved)] = saved
    return engine, -weights, torch.ones(21), case.tolerance


def one_rank_saves(case: Case) -> Measured:
    """The script does what the error tells it to, provided that no file was left."""
    engine, is_refused = _trained(case), False
    try:
        if probe.rank() == 0:
            torch.save(engine.module.state_dict(), scratch_folder() / _FILE)
    except GradfixError as error:
        is_refused = "save_16bit_model" in str(error) and not (scratch_folder() / _FILE).exists()
    if any(from_all_ranks(is_refused)):
        engine.save_16bit_model(str(scratch_folder()), _FILE)
    return _in_the_file(engine, case)


def all_ranks_save(case: Case) -> Measured:
    engine = _trained(case)
    engine.save_16bit_model(str(scratch_folder()), _FILE)
    return _in_the_file(engine, case)


SCENARIOS = [
    measured("placeholder-save", "torch-save", one_rank_saves, Case(stage=3, zero={GATHER_KEY: True})),
    measured("missing-export", "save-16bit-model", all_ranks_save, Case(stage=3)),
    under_framework("missing-export", "trainer-full", _ONE_STEP),
    under_framework("missing-export", "trainer-lora", replace(_ONE_STEP, lora=True, only_adapters=True)),
]
