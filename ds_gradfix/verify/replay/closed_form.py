"""Runs with one matrix and a loss that is linear in it, so that the right update is known in closed form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...utils.lazy import accelerator, torch
from ..harness.outcome import Outcome, Problem, failed_outcome
from ..harness.plugin import Plugin, captured_messages, latest_audit, reported_defects, switch_plugin
from ..harness.ranks import RanksFailed, run_ranks
from .case import Case

_SIZE = 12
WHOLE_GRADIENTS = {"reduce_scatter": False, "reduce_bucket_size": 1000}

Measured = tuple[Any, Any, Any, float]  # the engine, its update, the right one, and the tolerance
Measure = Callable[[Case], Measured]


def _gradient(rank: int, micro: int) -> Any:
    """Well conditioned as a mean. Each of two ranks has a large part of its own, which the other's cancels."""
    noise, shared, own = (
        torch.linalg.qr(torch.randn(_SIZE, _SIZE, generator=torch.Generator().manual_seed(seed))).Q
        for seed in (10 * rank + micro, 98, 99)
    )
    return (0.1 * noise + shared + 4 * (-1) ** rank * own) / 8


def _update(case: Case, make_mpu: Callable[[], Any] | None = None) -> tuple[Any, Any]:
    import deepspeed

    from .model import DTYPES

    layer = torch.nn.Sequential(torch.nn.Linear(_SIZE, _SIZE, bias=False))
    torch.nn.init.zeros_(layer[0].weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    arguments = dict(model_parameters=list(layer.parameters()), mpu=make_mpu and make_mpu())
    engine, *_ = deepspeed.initialize(model=layer, optimizer=optimizer, config=case.deepspeed_config(), **arguments)
    identity = torch.eye(_SIZE, dtype=DTYPES[case.precision], device=accelerator().current_device_name())
    for micro in range(case.accumulation):
        engine.backward((engine(identity).T * _gradient(torch.distributed.get_rank(), micro).to(identity.device)).sum())
        engine.step()
    with torch.no_grad():
        return engine, -engine(identity).T.float().cpu()


def _mean_gradient(case: Case) -> Any:
    return torch.stack(
        [_gradient(rank, micro) for rank in range(case.ranks) for micro in range(case.accumulation)]
    ).mean(0)


def sequence_parallel(case: Case) -> Measured:
    from .splitting import SequenceParallelGroups

    return *_update(case, SequenceParallelGroups), _mean_gradient(case) * case.ranks, case.tolerance


def sparse(case: Case) -> Measured:
    """Each row is looked up twice, and the gradient lists the two parts apart."""
    import deepspeed

    table = torch.nn.Embedding(_SIZE, _SIZE, sparse=True, _weight=torch.zeros(_SIZE, _SIZE))
    optimizer = torch.optim.SGD(table.parameters(), lr=1)
    engine, *_ = deepspeed.initialize(model=table, optimizer=optimizer, config=case.deepspeed_config())
    halves = _gradient(torch.distributed.get_rank(), 0).repeat(2, 1).to(engine.device) / 2
    engine.backward((engine(torch.arange(_SIZE, device=engine.device).repeat(2)) * halves).sum())
    engine.step()
    wanted = _mean_gradient(case)
    return engine, -table.weight.detach().float().cpu(), wanted * min(1, case.clip / wanted.norm()), case.tolerance


def _compare(measure: Measure, case: Case, plugin: Plugin | None) -> Outcome:
    switch_plugin(plugin)
    with captured_messages() as warnings:
        engine, update, wanted, tolerance = measure(case)
    errors: list[Any] = [None] * case.ranks  # a fault may show on one rank alone
    torch.distributed.all_gather_object(errors, float(((update - wanted).norm() / wanted.norm()).nan_to_num(1e9)))
    error = max(errors)
    text = f"the update is off by {error:.1%} (size {float(update.norm()):.3g} for {float(wanted.norm()):.3g})"
    outcome = Outcome(
        [] if error <= tolerance else [Problem("update", text)],
        error,
        warnings=warnings,
        reported=reported_defects(engine),
    )
    outcome.take_audits([latest_audit(engine)])
    return outcome


def run_closed_form(
    measure: Measure, case: Case, plugin: Plugin | None, on_device: bool, reusable: bool = True
) -> Outcome:
    try:
        return run_ranks(_compare, measure, case, plugin, ranks=case.ranks, on_device=on_device, reusable=reusable)[0]
    except RanksFailed as failure:
        return failed_outcome(failure)
