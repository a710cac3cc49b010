"""Scenarios for ranks that take different paths through the model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ...utils.lazy import torch
from ..harness.outcome import Outcome, Problem, failed_outcome
from ..harness.plugin import Plugin, repairs_all, switch_plugin
from ..harness.ranks import RanksFailed, run_ranks
from ..replay import probe
from ..replay.case import Case
from ..replay.closed_form import Measured
from .scenario import Scenario, measured, on_family


def reached_twice(case: Case) -> Measured:
    """Two forwards pass the same reentrant checkpoint, as the chosen and the rejected answer do in DPO."""
    from torch.utils.checkpoint import checkpoint

    engine = probe.build(case, probe.make_model((40,), (40,), (40,)))
    ones = torch.ones(3, requires_grad=True)
    engine.backward(sum(checkpoint(engine, ones * factor, use_reentrant=True) for factor in (1, 2 * probe.rank())))
    engine.step()
    return engine, -probe.read(engine), torch.full((120,), 2.0), case.tolerance


def skip_a_layer(case: Case) -> None:
    engine = probe.build(case, probe.make_model((40,), (20,)))
    for step in range(4):
        probe.train(engine, [1.0] if step == 3 and probe.rank() else [1.0, 1.0])


def route_more_tokens(case: Case) -> None:
    from deepspeed.moe.layer import MoE

    torch._dynamo.config.disable = True  # Newer releases compile the router, which takes longer than the trial.
    layer = MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2, use_rts=False)
    engine = probe.build(case, torch.nn.Sequential(layer))
    for step in range(2):
        engine.backward(engine(torch.ones(16 + 8 * step * probe.rank(), 4, device=engine.device))[0].sum())
        engine.step()


def _with_plugin(script: Callable[[Case], None], case: Case, plugin: Plugin | None) -> None:
    switch_plugin(plugin)
    script(case)


def _run_to_error(
    script: Callable[[Case], None], cause: str, case: Case, plugin: Plugin | None, on_device: bool
) -> Outcome:
    """These runs cannot train. What is right is an error that names the cause."""
    try:
        run_ranks(_with_plugin, script, case, plugin, seconds=60 if repairs_all(plugin) else 6, on_device=on_device)
    except RanksFailed as failure:
        outcome = failed_outcome(failure)
        return Outcome() if outcome.rank_errors and cause in outcome.rank_errors[0].text else outcome
    return Outcome([Problem("update", "the ranks have mixed up their tensors")])


def explained(patch: str, name: str, script: Callable[[Case], None], cause: str, case: Case) -> Scenario:
    return Scenario(patch, name, case, hangs_stock=True, runner=functools.partial(_run_to_error, script, cause))


_OVERLAPPED: dict[str, Any] = {"accumulation": 2, "zero": {"overlap_comm": True}}

SCENARIOS = [
    explained("zero3-paths", "skipped-layer", skip_a_layer, "Rank 0 ran layers.1 where rank 1 ran", Case(stage=3)),
    explained("moe-capacity", "more-tokens", route_more_tokens, "for 8 tokens in each expert on rank 0", Case()),
    Scenario("routed-experts", "zero2", Case(stage=2, routed=True, accumulation=2), hangs_stock=True),
    Scenario("routed-experts", "zero1", Case(stage=1, routed=True), hangs_stock=True),
    on_family("routed-experts", "zero1", "last-unused", unused="last_micro", **_OVERLAPPED),
    on_family("routed-experts", "zero1", "one-rank", unused="rank_and_last_micro", **_OVERLAPPED),
    measured("routed-experts", "reached-twice", reached_twice, Case(stage=2, zero={"reduce_bucket_size": 50})),
]
