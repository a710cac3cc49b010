"""Runs one case on real ranks, stock or patched, and judges every step."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..compat import engines
from ..compat.lazy import torch
from ..messages import logger
from ..runtime import lifecycle
from ..runtime.status import status
from .case import Case
from .outcome import Outcome, Problem
from .ranks import RanksFailed, RanksHung, run_ranks, scratch_folder
from .rig import prepare_cpu

Plugin = Mapping[str, Any]  # the arguments of apply()
PATCHED: Plugin = {}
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


def failed_outcome(failure: RanksFailed) -> Outcome:
    if isinstance(failure, RanksHung):
        problem = Problem("hang", f"ranks {sorted(failure.errors)} did not finish")
    else:
        lines = next(iter(failure.errors.values())).strip().splitlines()
        # A traceback's first unindented line names the error. A rank that died has only left its log.
        after_header = lines[1:] if lines[0].startswith("Traceback") else []
        problem = Problem("crash", next((line for line in after_header if line and line[0] != " "), lines[0])[:200])
    return Outcome([problem], traceback=str(failure))


@contextmanager
def captured_messages(level: int = logging.WARNING) -> Iterator[list[str]]:
    texts: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            texts.append(record.getMessage())

    handler = Collector(level)
    logger.addHandler(handler)
    try:
        yield texts
    finally:
        logger.removeHandler(handler)


def switch_plugin(plugin: Plugin | None) -> None:
    lifecycle.unapply()
    if plugin is not None:
        lifecycle.apply(**plugin)


def _train(case: Case, plugin: Plugin | None, check_norm: bool, switch_at_resume: bool) -> Outcome:
    from .judge import Judge
    from .trainee import Trainee

    def snapshots() -> list[Any]:
        gathered: list[Any] = [None] * case.ranks
        torch.distributed.all_gather_object(gathered, trainee.snapshot())
        return gathered

    switch_plugin(plugin)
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
            seen = snapshots()
            if judge:
                judge.see_step(index, seen)
    outcome = judge.outcome if judge else Outcome()
    outcome.run, outcome.warnings = engines.describe(trainee.adapter), warnings
    outcome.acted = {name: patch.times_acted for name, patch in status(trainee.engine).patches.items()}
    return outcome
