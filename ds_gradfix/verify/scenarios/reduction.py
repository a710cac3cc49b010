"""Scenarios for the backward and the reduction."""

import functools
from dataclasses import replace

from ...utils.lazy import torch
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import WHOLE_GRADIENTS, Measured, run_closed_form, sequence_parallel
from .scenario import FAMILIES, Scenario, measured, on_family

_IMMEDIATE = {"bf16": {"enabled": True, "immediate_grad_update": True}}
_ADDED_AT_ONCE = replace(FAMILIES["bf16-optimizer"], loss="twice", checkpointing="reentrant", config=_IMMEDIATE)
_ALL_REDUCE = {"reduce_scatter": False, "reduce_bucket_size": 16}
_WIDE_BUCKET = {"reduce_bucket_size": 1000}
_TO_OWNERS = {"use_multi_rank_bucket_allreduce": False, "round_robin_gradients": True}
_OVER_SEQUENCE = functools.partial(run_closed_form, sequence_parallel)


def through_second_engine(case: Case) -> Measured:
    """The loss passes through another engine, as a generator's does through a GAN's discriminator."""
    second = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.ones_(second.weight)
    second = probe.build(replace(case, accumulation=4), second)
    first = torch.nn.Linear(1, 4, bias=False)
    torch.nn.init.zeros_(first.weight)
    engine = probe.build(case, first)
    for _ in range(case.accumulation):
        engine.backward(second(engine(torch.ones(1, device=engine.device))).sum())
        engine.step()
    return engine, -engine(torch.ones(1, device=engine.device)).detach().cpu(), torch.ones(4), case.tolerance


SCENARIOS = [
    *(on_family("gas-scaling", each, "trainer", accumulation=2, boundaries="trainer") for each in ("plain", "zero3")),
    on_family("gas-scaling", "plain", "penalty", accumulation=3, loss="penalty"),
    on_family("gas-scaling", "pipeline"),
    Scenario("gas-scaling", "no-sync", Case(stage=1, accumulation=2, boundaries="no_sync"), (">=0.16.0",)),
    measured("gas-scaling", "second-engine", through_second_engine, Case(stage=2), ">=0.18.3", "second engine"),
    on_family("fp16-loss-scale", "fused", accumulation=2),
    on_family("fp16-loss-scale", "unfused", loss="outside"),
    on_family("fp16-loss-scale", "unfused", "pipeline", pipeline=2, accumulation=2),
    on_family("bf16-clearing", "bf16-optimizer", "two-forwards", loss="twice", accumulation=2),
    Scenario("bf16-clearing", "bf16-optimizer-immediate", _ADDED_AT_ONCE, (">=0.13.3",)),
    on_family("unreduced-gradients", "zero1", accumulation=2, accumulation_dtype="fp32", proves="zero1"),
    on_family("unreduced-gradients", "bf16-optimizer", accumulation=2, proves="bf16"),
    on_family("moe-gate", "zero2", experts=2),
    on_family("moe-accumulation", "plain", experts=2, accumulation=3, boundaries="repeated"),
    on_family("moe-scale", "plain", experts=2, proves="without zero"),
    on_family("moe-scale", "zero2", experts=2, ranks=4, proves="zero"),
    on_family("moe-bucket-scale", "zero2", experts=2, zero=_WIDE_BUCKET),
    Scenario("moe-owner", "zero1", Case(stage=1, experts=2, ranks=4, zero=_TO_OWNERS), (">=0.12.4",)),
    Scenario("moe-owner", "zero2", Case(stage=2, experts=2, ranks=4, zero=_TO_OWNERS | _WIDE_BUCKET), (">=0.12.4",)),
    on_family("moe-reduction", "zero1", experts=2, zero={"contiguous_gradients": False}),
    on_family("zero3-predivide", "zero3", zero=_ALL_REDUCE, config={"gradient_predivide_factor": 3.0}),
    on_family("bucket-dtype", "zero2", communication_dtype="fp32", accumulation=2),
    Scenario("bucket-dtype", "autocast", Case(stage=1, autocast="bf16"), (">=0.17.2",)),
    on_family("plain-pipeline", "plain", pipeline=2, accumulation=2),
    Scenario("sequence-parallel-groups", "zero3", Case(stage=3, zero=WHOLE_GRADIENTS), runner=_OVER_SEQUENCE),
    Scenario("sequence-parallel-scale", "plain", Case(), runner=_OVER_SEQUENCE, proves="without zero"),
    Scenario("sequence-parallel-scale", "zero3", Case(stage=3), runner=_OVER_SEQUENCE),
]
