"""Runs one case on real ranks, stock or patched, and judges every step."""

from __future__ import annotations

import pickle
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ...compat import adapters
from ...utils.lazy import torch
from ..harness.outcome import Outcome, failed_outcome
from ..harness.plugin import (
    PATCHED,
    Plugin,
    captured_messages,
    latest_audit,
    reported_defects,
    switch_plugin,
    times_acted,
)
from ..harness.ranks import RanksFailed, from_all_ranks, run_ranks, scratch_folder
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
    """`plugin` is None for stock. Stock's norm is judged only on request, since it would fail every case.

    With `switch_at_resume`, a stock run resumes with the plugin, and a patched run without it.
    """
    check_norm = plugin is not None if check_norm is None else check_norm
    if on_device and case.fused:
        seconds += _COMPILE_SECONDS

    def on_ranks(part: Case, *where: Any) -> list[Outcome]:
        arguments = (part, plugin, check_norm, switch_at_resume, *where)
        return run_ranks(_train, *arguments, ranks=part.ranks, seconds=seconds, on_device=on_device, reusable=True)

    try:
        if case.saved_ranks is None or case.resume_at is None:
            outcomes = on_ranks(case)
        else:
            with tempfile.TemporaryDirectory(prefix="ds_gradfix_") as folder:
                earlier = on_ranks(replace(case, ranks=case.saved_ranks), Path(folder), "until the save")
                outcomes = [*on_ranks(case, Path(folder), "from the load"), *earlier]
            outcomes[0].findings += [each for each in earlier[0].findings if each not in outcomes[0].findings]
    except RanksFailed as failure:
        return failed_outcome(failure)
    outcomes[0].warnings = [text for outcome in outcomes for text in outcome.warnings]
    return outcomes[0]


def _train(
    case: Case,
    plugin: Plugin | None,
    check_norm: bool,
    switch_at_resume: bool,
    folder: Path | None = None,
    part: Literal["whole", "until the save", "from the load"] = "whole",
) -> Outcome:
    """Runs in each rank. If the world size changes, the run has two parts, and the first stores its judge."""
    from .judge import Judge
    from .trainee import Snapshot, Trainee, resume

    def snapshots() -> list[Snapshot]:
        return from_all_ranks(trainee.snapshot())

    switch_plugin(plugin)
    folder, is_first = folder or scratch_folder(), torch.distributed.get_rank() == 0
    audits, unaudited = [], False
    first_step = (case.resume_at or 0) if part == "from the load" else 0
    with captured_messages() as warnings:
        if case.earlier_engine is not None:
            Trainee(case.earlier_engine)
        if part == "from the load":
            judge = pickle.loads((folder / "judge").read_bytes()) if is_first else None
        else:
            trainee = Trainee(case)
            judge, seen = Judge(case, trainee.device, check_norm) if is_first else None, snapshots()
            if judge:
                judge.see_no_change("initialize", seen)
        for index in range(first_step, case.steps):
            if index == case.resume_at and part != "from the load":
                trainee.save(index, folder)
                if part == "until the save":
                    if judge:
                        (folder / "judge").write_bytes(pickle.dumps(judge))
                    break
            if index == case.resume_at:
                if switch_at_resume:
                    switch_plugin(PATCHED if plugin is None else None)
                trainee = resume(case, index, folder)
                audits.append(latest_audit(trainee.engine))
                seen = snapshots()
                if judge:
                    judge.see_resume(case, seen)
            if index == case.edit_at:
                trainee.edit_weights()
                if judge:
                    judge.see_edit()
            trainee.step(index)
            audits.append(latest_audit(trainee.engine))
            if (plugin or {}).get("audit_every") == 1 and not switch_at_resume and trainee.engine.was_step_applied():
                unaudited |= audits[-1] is None or audits[-1].step != trainee.engine.global_steps
            seen = snapshots()
            if judge:
                judge.see_step(index, seen)
    outcome = judge.outcome if judge else Outcome()
    outcome.run, outcome.warnings = adapters.describe(trainee.adapter), warnings
    outcome.take_audits(audits)
    outcome.audit_failed = unaudited
    outcome.reported = reported_defects(trainee.engine)
    outcome.acted = times_acted(trainee.engine)
    return outcome
