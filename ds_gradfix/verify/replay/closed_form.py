"""Judges runs whose right result is known in closed form, so that they need no reference run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...utils.lazy import torch
from ...utils.types import Tensor
from ..harness.outcome import Outcome, Problem, failed_outcome
from ..harness.plugin import Plugin, captured_messages, latest_audit, reported_defects, switch_plugin
from ..harness.ranks import RanksFailed, from_all_ranks, run_ranks
from . import probe
from .case import Case

_SIZE = 12
WHOLE_GRADIENTS = {"reduce_scatter": False, "reduce_bucket_size": 1000}

Measured = tuple[Any, Tensor, Tensor, float]  # the engine, its result, the right result, and the tolerance
Measure = Callable[[Case], Measured]


def _gradient(rank: int, micro: int) -> Tensor:
    """Each of two ranks gets a large part that cancels in the mean. That mean is well conditioned."""
    noise, shared, own = (
        torch.linalg.qr(torch.randn(_SIZE, _SIZE, generator=torch.Generator().manual_seed(seed))).Q
        for seed in (10 * rank + micro, 98, 99)
    )
    return (0.1 * noise + shared + 4 * (-1) ** rank * own) / 8


def _mean_gradient(case: Case) -> Tensor:
    return torch.stack(
        [_gradient(rank, micro) for rank in range(case.ranks) for micro in range(case.accumulation)]
    ).mean(0)


def sequence_parallel(case: Case) -> Measured:
    from .model import DTYPES
    from .splitting import SequenceParallelGroups

    layer = torch.nn.Sequential(linear := torch.nn.Linear(_SIZE, _SIZE, bias=False))
    torch.nn.init.zeros_(linear.weight)
    engine = probe.build(case, layer, mpu=SequenceParallelGroups())
    identity = torch.eye(_SIZE, dtype=DTYPES[case.precision], device=engine.device)
    for micro in range(case.accumulation):
        engine.backward((engine(identity).T * _gradient(probe.rank(), micro).to(engine.device)).sum())
        engine.step()
    with torch.no_grad():
        return engine, -engine(identity).T.float().cpu(), _mean_gradient(case) * case.ranks, case.tolerance


def sparse(case: Case) -> Measured:
    """Each row is looked up twice, and the gradient lists the two parts apart."""
    table = torch.nn.Embedding(_SIZE, _SIZE, sparse=True, _weight=torch.zeros(_SIZE, _SIZE))
    engine = probe.build(case, table)
    halves = _gradient(probe.rank(), 0).repeat(2, 1).to(engine.device) / 2
    engine.backward((engine(torch.arange(_SIZE, device=engine.device).repeat(2)) * halves).sum())
    engine.step()
    wanted = _mean_gradient(case)
    clipped = wanted * (case.clip / wanted.norm()).clamp(max=1)
    return engine, -table.weight.detach().float().cpu(), clipped, case.tolerance


def is_off_by(error: float, update: Tensor, wanted: Tensor) -> str:
    return f"is off by {error:.1%} (norm {float(update.norm()):.3g}, expected {float(wanted.norm()):.3g})"


def _compare(measure: Measure, case: Case, plugin: Plugin | None) -> Outcome:
    switch_plugin(plugin)
    with captured_messages() as warnings:
        engine, update, wanted, tolerance = measure(case)
    # A fault may show on one rank alone.
    error = max(from_all_ranks(float(((update - wanted).norm() / wanted.norm()).nan_to_num(1e9))))
    outcome = Outcome(worst_error=error, warnings=warnings, reported=reported_defects(engine))
    if error > tolerance:
        outcome.problems.append(Problem("update", f"the update {is_off_by(error, update, wanted)}"))
    outcome.take_audits([latest_audit(engine)])
    return outcome


def run_closed_form(
    measure: Measure, case: Case, plugin: Plugin | None, on_device: bool, reusable: bool = True
) -> Outcome:
    try:
        return run_ranks(_compare, measure, case, plugin, ranks=case.ranks, on_device=on_device, reusable=reusable)[0]
    except RanksFailed as failure:
        return failed_outcome(failure)
