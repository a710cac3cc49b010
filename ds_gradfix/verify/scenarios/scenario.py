"""Defines a scenario, which is a run that stock DeepSpeed gets wrong and a patch repairs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ...patches.patch import EVERY_RELEASE
from ...versions import within
from ..frameworks.job import FrameworkJob
from ..frameworks.trial import run_job
from ..harness.outcome import Outcome
from ..harness.plugin import Plugin, repairs_all
from ..replay.case import Case
from ..replay.closed_form import Measure, run_closed_form
from ..replay.trial import run_trial

CLIP = 0.01  # well below the model's gradient norm

# One case for each path through DeepSpeed's step.
FAMILIES = {
    "plain": Case(),
    "fused": Case(precision="fp16", fused=True, scale_window=100),
    "unfused": Case(precision="fp16", scale_window=100),
    "bf16-optimizer": Case(stage=1, precision="bf16", accumulation_dtype="fp32"),
    "zero1": Case(stage=1, precision="fp16", scale_window=100),
    "zero2": Case(stage=2, precision="bf16"),
    "zero2-offload": Case(stage=2, offload=True),
    "zero3": Case(stage=3, ranks=3),
    "zero3-offload": Case(stage=3, precision="bf16", offload=True),
    "pipeline": Case(stage=1, pipeline=2, accumulation=2),
}


@dataclass(frozen=True)
class Scenario:
    """By default, a scenario trains its `case` and compares each step with plain PyTorch.

    A `runner` or a `job` replaces that. The stored results are keyed by `id`, so renaming a scenario discards them.
    """

    patch: str
    name: str
    case: Case
    runs_on: tuple[str, ...] = EVERY_RELEASE  # the releases that have the features which it uses
    check_norm: bool = False  # It is about the reported norm, so stock is judged on that too.
    hangs_stock: bool = False  # A run without the patch then gets a short time limit.
    runner: Callable[..., Outcome] | None = None  # It is called with (case, plugin, on_device=...).
    proves: str = ""  # the name of one of the patch's `affects`, if it has several
    job: FrameworkJob | None = None  # This runs under the installed Trainer or accelerate, and is compared with DDP.

    @property
    def id(self) -> str:
        return f"{self.patch}/{self.name}"

    def can_run(self, release: str) -> bool:
        return within(release, *self.runs_on)

    def run(self, plugin: Plugin | None, on_device: bool = False) -> Outcome:
        """`plugin` holds the arguments of apply(), or is None for stock."""
        if self.job is not None:
            return run_job(self.job, plugin, on_device)
        if self.runner is not None:
            return self.runner(self.case, plugin, on_device=on_device)
        whole_plugin = plugin is not None and not plugin.get("disable")
        seconds = 4 if self.hangs_stock and not repairs_all(plugin) else 30
        return run_trial(self.case, plugin, self.check_norm or whole_plugin, seconds=seconds, on_device=on_device)


def under_framework(patch: str, name: str, job: FrameworkJob, proves: str = "") -> Scenario:
    return Scenario(patch, name, Case(stage=job.stage), proves=proves, job=job)


def measured(
    patch: str,
    name: str,
    measure: Measure,
    case: Case,
    runs_on: str = EVERY_RELEASE[0],
    proves: str = "",
    fresh_ranks: bool = False,
) -> Scenario:
    """A scenario with a closed-form result. Set `fresh_ranks` if `measure` changes DeepSpeed's globals."""
    runner = functools.partial(run_closed_form, measure, reusable=not fresh_ranks)
    return Scenario(patch, name, case, (runs_on,), runner=runner, proves=proves)


def on_family(
    patch: str, family: str, name: str = "", check_norm: bool = False, proves: str = "", **changes: Any
) -> Scenario:
    """A scenario whose case is one of `FAMILIES`, with these changes."""
    return Scenario(
        patch,
        "-".join(filter(None, [family, name])),
        replace(FAMILIES[family], **changes),
        check_norm=check_norm,
        proves=proves,
    )
