"""Runs a job on real ranks, stock or patched, and compares where it ends with where DDP does."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import math
import sys
from dataclasses import replace
from typing import Any, NamedTuple

from ...runtime.state import state_of
from ...runtime.status import status
from ...utils.lazy import accelerator, torch
from ..harness.cpu import prepare_cpu
from ..harness.outcome import Outcome, Problem, failed_outcome
from ..harness.plugin import Plugin, captured_messages, switch_plugin
from ..harness.ranks import RanksFailed, run_ranks
from .job import RANKS, FrameworkJob

TOLERANCE = 1e-3  # of a tensor's whole change, in fp32
_SECONDS, _COMPILE_SECONDS = 90, 300
_IMPORTS = {
    "accelerate": ("accelerate",),
    "transformers": ("transformers.trainer", "transformers.models.llama.modeling_llama"),
    "peft": ("peft",),
}


class _End(NamedTuple):
    changes: dict[str, Any]  # by trainable parameter, as numpy arrays
    updates: int
    outcome: Outcome


def is_installed(job: FrameworkJob) -> bool:
    return all(importlib.util.find_spec(name) is not None for name in job.libraries)


def run_job(job: FrameworkJob, plugin: Plugin | None, on_device: bool = False) -> Outcome:
    """`plugin` is None for stock."""
    try:
        # DDP has no stages, and a resume must not change where a run ends.
        truth = _under_ddp(replace(job, stage=0, count_in_config=True, resume_at=None, zero={}), on_device)
        end, *others = _on_ranks(job, True, plugin, on_device)
    except RanksFailed as failure:
        return failed_outcome(failure)
    outcome = end.outcome
    outcome.warnings += [text for each in others for text in each.outcome.warnings]
    errors = {name: _distance(end.changes[name], change) for name, change in truth.changes.items()}
    worst = max(errors, key=errors.__getitem__)
    outcome.worst_error = errors[worst]
    if end.updates != truth.updates:
        outcome.problems.append(Problem("update", f"{end.updates} updates where DDP makes {truth.updates}"))
    if errors[worst] > TOLERANCE:
        outcome.problems.append(Problem("update", f"the change of {worst} is {errors[worst]:.1%} off DDP's"))
    return outcome


def _distance(change: Any, truth: Any) -> float:
    apart, size = (math.sqrt((each**2).sum()) for each in (change - truth, truth))
    return apart and (apart / size if size and math.isfinite(apart) else math.inf)


@functools.cache
def _under_ddp(job: FrameworkJob, on_device: bool) -> _End:
    return _on_ranks(job, False, None, on_device)[0]


def _on_ranks(job: FrameworkJob, with_deepspeed: bool, plugin: Plugin | None, on_device: bool) -> list[_End]:
    if not on_device:
        prepare_cpu()
        with contextlib.suppress(Exception):  # the ranks then fail in the same way, and that is reported
            import_libraries(job)  # once, and not again in each forked rank
    seconds = _SECONDS + _COMPILE_SECONDS * (on_device and job.offload)
    return run_ranks(_train, job, with_deepspeed, plugin, ranks=RANKS, seconds=seconds, on_device=on_device)


def import_libraries(job: FrameworkJob) -> None:
    for name in (name for library in job.libraries for name in _IMPORTS[library]):
        importlib.import_module(name)


def _train(job: FrameworkJob, with_deepspeed: bool, plugin: Plugin | None) -> _End:
    from . import loops, workload

    def fresh_model() -> Any:
        return workload.language_model(job) if job.loop == "trainer" else workload.Bigrams()

    def config() -> loops.Config:
        return job.deepspeed_config() if with_deepspeed else None

    if job.offload and accelerator().device_name() == "cpu":
        stand_in_for_cpu_adam()
    switch_plugin(plugin)
    first, second = fresh_model(), fresh_model()  # before ZeRO-3 can take over their construction
    before = {name: param.detach().clone() for name, param in first.named_parameters() if param.requires_grad}
    with captured_messages() as warnings:
        if job.resume_at is not None:
            loops.train(job, config(), second, save=True)
        trained = loops.train(job, config(), first, resume=job.resume_at is not None)
    params = dict(first.named_parameters())
    changes = {name: (_whole(params[name]) - weight).numpy() for name, weight in before.items()}
    digest = hashlib.sha256(b"".join(change.tobytes() for change in changes.values())).hexdigest()
    outcome = Outcome(digest=digest, warnings=warnings)
    if (state := state_of(trained.engine)) is not None and state.callbacks:
        outcome.run = state.run
        outcome.take_audits([state.audit.last if state.audit else None])
        outcome.acted = {name: patch.times_acted for name, patch in status(trained.engine).patches.items()}
    return _End(changes, trained.engine.global_steps if with_deepspeed else trained.steps, outcome)


def _whole(param: Any) -> Any:
    """ZeRO-3's own gathering fails after a backward that no step has followed."""
    if not hasattr(param, "ds_tensor"):
        return param.detach().cpu()
    parts = [None] * RANKS
    torch.distributed.all_gather_object(parts, param.ds_tensor.detach().cpu())
    return torch.cat(parts)[: param.ds_numel].view(param.ds_shape)


def stand_in_for_cpu_adam() -> None:
    """Compiling the real kernel takes a minute. accelerate's replacing of the optimizer stays as it is."""

    class DeepSpeedCPUAdam(torch.optim.AdamW):
        def __init__(self, params: Any, adamw_mode: bool = True, **values: Any) -> None:
            super().__init__(params, **values)
            self.adam_w_mode = adamw_mode

        def grad_scale_supported(self) -> bool:
            return False

    for name, module in list(sys.modules.items()):
        if name.startswith(("deepspeed.runtime", "deepspeed.ops.adam")) and "DeepSpeedCPUAdam" in vars(module):
            vars(module)["DeepSpeedCPUAdam"] = DeepSpeedCPUAdam
