"""Scenarios for models that are partitioned while they are built."""

from collections.abc import Callable

from ...utils.lazy import torch
from ...utils.types import Module
from ..frameworks.job import FrameworkJob
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .paths import explained
from .scenario import measured, under_framework

_CASE = Case(stage=3)


def _partitioned(case: Case, make: Callable[[], Module]) -> Module:
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=case.deepspeed_config(0), dtype=torch.float32):
        return make()


def initialised_by_parent(case: Case) -> Measured:
    def make() -> Module:
        model = probe.make_model((5, 5), (25,))
        torch.nn.init.constant_(model.layers[0].weight, 3.0)
        model.layers[1].weight.data.fill_(1.5).mul_(2)
        return model

    engine = probe.build(case, _partitioned(case, make))
    probe.train(engine, [1.0, 1.0])
    return engine, probe.read(engine), torch.full((50,), 2.0), case.tolerance


def loaded_between_steps(case: Case) -> Measured:
    engine, loaded = probe.build(case, probe.make_model((5, 9))), torch.arange(45.0)
    probe.train(engine, [1.0])
    engine.module.load_state_dict({"layers.0.weight": loaded.view(5, 9)})
    probe.train(engine, [1.0])
    return engine, probe.read(engine), loaded - 1, case.tolerance


def run_a_teacher(case: Case) -> None:
    teacher = _partitioned(case, lambda: torch.nn.Embedding(4, 4))
    teacher(torch.zeros(1, dtype=torch.long, device=next(teacher.parameters()).device))


SCENARIOS = [
    measured("partitioned-writes", "parent", initialised_by_parent, _CASE, fresh_ranks=True),
    measured("partitioned-writes", "load", loaded_between_steps, _CASE),
    explained("missing-engine", "teacher", run_a_teacher, "no engine gathers them", _CASE),
    under_framework(
        "unconverted-weights", "mixtral", FrameworkJob(stage=3, pretrained=True, accumulation=1, micro_batches=2)
    ),
]
