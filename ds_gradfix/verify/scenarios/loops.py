"""Scenarios for what a script's own training loop does between the engine's calls."""

from ...utils.lazy import torch
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import CLIP, FAMILIES, measured, on_family


def clipped_by_value(case: Case) -> Measured:
    engine = probe.build(case, probe.make_model((8,)))
    engine.backward(engine([4.0]))
    torch.nn.utils.clip_grad_value_(engine.parameters(), 0.5)
    engine.step()
    return engine, -probe.read(engine), torch.full((8,), 0.5), case.tolerance


def past_the_engine(case: Case) -> Measured:
    engine = probe.build(case, model := probe.make_model((8,)))
    model([2.0 * probe.rank()]).backward()
    engine.step()
    return engine, -probe.read(engine), torch.ones(8), case.tolerance


def with_penalty(case: Case) -> Measured:
    engine = probe.build(case, model := probe.make_model((8,)))
    for _ in range(case.accumulation):
        (engine([1.0]) + model.layers[0].weight.sum()).backward()
        engine.step()
    return engine, -probe.read(engine), torch.full((8,), 2.0), case.tolerance


def two_forwards(case: Case) -> Measured:
    """Only the later forward uses the second layer, so its gradient is complete when the earlier one is reached."""
    engine = probe.build(case, probe.make_model((8,), (8,)))
    (engine([1.0]) + engine([1.0, 2.0])).backward()
    engine.step()
    return engine, -probe.read(engine), torch.full((16,), 2.0), case.tolerance


SCENARIOS = [
    *(
        on_family("zero-grad", family, f"each-{owner}", accumulation=2, zero_grad=owner)
        for family, owner in (("plain", "optimizer"), ("zero1", "model"), ("zero3", "wrapper"))
    ),
    *(
        on_family("zero-grad", family, "discarded", accumulation=2, zero_grad="engine", discards=True)
        for family in ("bf16-optimizer", "zero2", "zero2-offload", "zero3-offload")
    ),
    on_family("zero-grad", "unfused", "discarded", zero_grad="optimizer", discards=True),
    *(
        on_family("script-clipping", family, clip=CLIP, script_clips=True)
        for family in ("unfused", "zero1", "zero2-offload", "zero3")
    ),
    measured("ignored-clipping", "by-value", clipped_by_value, Case(stage=2)),
    measured("bare-backward", "plain", past_the_engine, Case()),
    measured("bare-backward", "bf16-optimizer", past_the_engine, FAMILIES["bf16-optimizer"], "<0.17.6"),
    measured("bare-division", "penalty", with_penalty, Case(stage=2, accumulation=2), ">=0.18.3"),
    measured("bf16-clearing", "bare", two_forwards, FAMILIES["bf16-optimizer"], ">=0.18.5"),
]
