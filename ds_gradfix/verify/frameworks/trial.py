"""Runs a job on real ranks, stock or patched, and compares its final weights with those of DDP."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import math
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from ...runtime.state import state_of
from ...utils.lazy import accelerator, torch
from ...utils.types import Module, Tensor
from ..harness.cpu import prepare_cpu
from ..harness.outcome import Outcome, Problem, failed_outcome
from ..harness.plugin import Plugin, captured_messages, latest_audit, switch_plugin, times_acted
from ..harness.ranks import RanksFailed, from_all_ranks, run_ranks
from .job import RANKS, FrameworkJob

TOLERANCE = 1e-3  # relative to a tensor's change over the whole run, in fp32
_SECONDS, _COMPILE_SECONDS = 90, 300
_IMPORTS = {
    "accelerate": ("accelerate",),
    "transformers": ("transformers.trainer", "transformers.models.llama.modeling_llama"),
    "peft": ("peft",),
}


class _RankResult(NamedTuple):
    changes: dict[str, Any]  # each trainable parameter's change over the run, as a numpy array
    updates: int
    outcome: Outcome


def is_installed(job: FrameworkJob) -> bool:
    return all(importlib.util.find_spec(name) is not None for name in job.libraries)


def run_job(job: FrameworkJob, plugin: Plugin | None, on_device: bool = False) -> Outcome:
    """`plugin` is None for stock."""
    try:
        # DDP has no stages, and a resume must not change where a run ends.
        ddp = _under_ddp(replace(job, stage=0, count_in_config=True, resume_at=None, zero={}, sections={}), on_device)
        end, *others = _on_ranks(job, True, plugin, on_device)
    except RanksFailed as failure:
        return failed_outcome(failure)
    outcome = end.outcome
    outcome.warnings += [text for each in others for text in each.outcome.warnings]
    errors = {name: _relative_error(end.changes[name], change) for name, change in ddp.changes.items()}
    worst = max(errors, key=errors.__getitem__)
    outcome.worst_error = errors[worst]
    if end.updates != ddp.updates:
        outcome.problems.append(Problem("update", f"it makes {end.updates} updates, and DDP makes {ddp.updates}"))
    if errors[worst] > TOLERANCE:
        outcome.problems.append(Problem("update", f"the change of {worst} is {errors[worst]:.1%} off that under DDP"))
    return outcome


def _relative_error(change: Any, ddp: Any) -> float:
    apart, size = (math.sqrt((each**2).sum()) for each in (change - ddp, ddp))
    if not apart:
        return 0.0
    return apart / size if size and math.isfinite(apart) else math.inf


@functools.cache
def _under_ddp(job: FrameworkJob, on_device: bool) -> _RankResult:
    return _on_ranks(job, False, None, on_device)[0]


def _on_ranks(job: FrameworkJob, with_deepspeed: bool, plugin: Plugin | None, on_device: bool) -> list[_RankResult]:
    if not on_device:
        prepare_cpu()
        with contextlib.suppress(Exception):  # The ranks will meet the same error, and report it.
            import_libraries(job)  # The forked ranks inherit them.
    seconds = _SECONDS + (_COMPILE_SECONDS if on_device and job.offload else 0)
    return run_ranks(_train, job, with_deepspeed, plugin, ranks=RANKS, seconds=seconds, on_device=on_device)


def import_libraries(job: FrameworkJob) -> None:
    for name in (name for library in job.libraries for name in _IMPORTS[library]):
        importlib.import_module(name)


def _train(job: FrameworkJob, with_deepspeed: bool, plugin: Plugin | None) -> _RankResult:
    from . import loops, workload

    def fresh_model() -> Module:
        return workload.language_model(job) if job.loop == "trainer" else workload.Bigrams()

    def config() -> loops.Config:
        return job.deepspeed_config() if with_deepspeed else None

    if job.offload and accelerator().device_name() == "cpu":
        stand_in_for_cpu_adam()
    switch_plugin(plugin)
    first, second = fresh_model(), fresh_model()  # Later, zero.Init would take over their construction.
    before = {name: param.detach().clone() for name, param in first.named_parameters() if param.requires_grad}
    with captured_messages() as warnings:
        if job.pretrained and with_deepspeed:
            first = loops.reloaded(job, first)
        if job.resume_at is not None:
            loops.train(job, config(), second, save=True)
        trained = loops.train(job, config(), first, resume=job.resume_at is not None)
        exported = loops.exported_weights(trained.owner) if job.exports else {}
    params = dict(first.named_parameters())

    def final(name: str) -> Tensor:
        """A weight that an export lacks has lost its training. PEFT leaves the adapter's name out of the keys."""
        return exported.get(name.replace(".default", ""), before[name]) if job.exports else _full_weight(params[name])

    changes = {name: (final(name) - weight).numpy() for name, weight in before.items()}
    digest = hashlib.sha256(b"".join(change.tobytes() for change in changes.values())).hexdigest()
    outcome = Outcome(digest=digest, warnings=warnings)
    if (state := state_of(trained.engine)) is not None and state.callbacks:
        outcome.run = state.run
        outcome.take_audits([latest_audit(trained.engine)])
        outcome.acted = times_acted(trained.engine)
    return _RankResult(changes, trained.engine.global_steps if with_deepspeed else trained.steps, outcome)


def _full_weight(param: Any) -> Tensor:
    """Gathers the partitions by hand, as ZeRO-3's own gather fails after a backward that no step has followed."""
    if not hasattr(param, "ds_tensor"):
        return param.detach().cpu()
    return torch.cat(from_all_ranks(param.ds_tensor.detach().cpu()))[: param.ds_numel].view(param.ds_shape)


def stand_in_for_cpu_adam() -> None:
    """Replaces CPU Adam, which takes a minute to compile. accelerate still swaps the optimizer as usual."""

    class DeepSpeedCPUAdam(torch.optim.AdamW):
        __module__ = "deepspeed.ops.adam"

        def __init__(self, params: Iterable[Tensor], adamw_mode: bool = True, **values: Any) -> None:
            super().__init__(params, **values)
            self.adam_w_mode = adamw_mode

        def grad_scale_supported(self) -> bool:
            return False

    for name, module in list(sys.modules.items()):
        if name.startswith(("deepspeed.runtime", "deepspeed.ops.adam")) and "DeepSpeedCPUAdam" in vars(module):
            vars(module)["DeepSpeedCPUAdam"] = DeepSpeedCPUAdam
