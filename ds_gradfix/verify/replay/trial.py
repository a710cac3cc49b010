"""Runs one case on real ranks, stock or patched, and judges every step."""

from __future__ import annotations

from typing import Any

from ...compat import engines
from ...compat.lazy import torch
from ...runtime.status import status
from ..harness.cpu import prepare_cpu
from ..harness.outcome import Outcome, failed_outcome
from ..harness.plugin import PATCHED, Plugin, captured_messages, latest_audit, reported_defects, switch_plugin
from ..harness.ranks import RanksFailed, run_ranks, scratch_folder
from .case import Case

_COMPILE_SECONDS = 300  # for DeepSpeed's Adam kernels, on first use


def run_trial(
    case: Case,
    plugin: Plugin | None,
    check_norm: bool | None = None,
    switch_at_resume: bool = False,
    seconds: float = 30,
    on_device: bool = False,
) -> Outcome:
    """`plugin` is None for stock. Stock's norm is judged only on request, or every case would fail for it."""
    if not on_device:
        prepare_cpu()
    from . import judge  # noqa: F401  (imported once here, and not again in each forked rank)

    check_norm = plugin is not None if check_norm is None else check_norm
    try:
        outcomes = run_ranks(
            _train,
            case,
            plugin,
            check_norm,
            switch_at_resume,
            ranks=case.ranks,
            seconds=seconds + _COMPILE_SECONDS * (on_device and case.fused),
            on_device=on_device,
            reusable=True,
        )
    except RanksFailed as failure:
        return failed_outcome(failure)
    outcomes[0].warnings = [text for outcome in outcomes for text in outcome.warnings]
    return outcomes[0]


def _train(case: Case, plugin: Plugin | None, check_norm: bool, switch_at_resume: bool) -> Outcome:
    from .judge import Judge
    from .trainee import Trainee

    def snapshots() -> list[Any]:
        gathered: list[Any] = [None] * case.ranks
        torch.distributed.all_gather_object(gathered, trainee.snapshot())
        return gathered

    switch_plugin(plugin)
    audits, unaudited = [], False
    with captured_messages() as warnings:
        if case.earlier_engine is not None:
            Trainee(case.earlier_engine)
        trainee = Trainee(case)
        judge = Judge(case, trainee.device, check_norm) if torch.distributed.get_rank() == 0 else None
        seen = snapshots()
        if judge:
            judge.see_no_change("initialize", seen)
        for index in range(case.steps):
            if index == case.resume_at:
                folder = str(scratch_folder() / "checkpoint")
                trainee.engine.save_checkpoint(folder)
                torch.distributed.barrier()
                if switch_at_resume:
                    switch_plugin(PATCHED if plugin is None else None)
                trainee = Trainee(case, index)
                trainee.engine.load_checkpoint(folder)
                seen = snapshots()
                if judge:
                    judge.see_no_change("resume", seen)
            trainee.step(index)
            audits.append(latest_audit(trainee.engine))
            if (plugin or {}).get("audit_every") == 1 and not switch_at_resume and trainee.engine.was_step_applied():
                unaudited |= audits[-1] is None or audits[-1].step != trainee.engine.global_steps
            seen = snapshots()
            if judge:
                judge.see_step(index, seen)
    outcome = judge.outcome if judge else Outcome()
    outcome.run, outcome.warnings = engines.describe(trainee.adapter), warnings
    outcome.take_audits(audits)
    outcome.audit_failed = unaudited
    outcome.reported = reported_defects(trainee.engine)
    outcome.acted = {name: patch.times_acted for name, patch in status(trainee.engine).patches.items()}
    return outcome
