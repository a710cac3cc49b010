"""The protocol that every check follows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from ...compat.hooks import Hooks
from ...compat.hooks.calls import InnerStep, Load
from ...step import Step
from ..audited_step import AuditedStep
from ..host import Host
from ..record import AuditRecord, AuditReport, Discrepancy


class Check:
    """Each engine has one instance of each check, which overrides the methods that it needs.

    Only `judge` and `judge_load` may communicate. They do so through `host.exchange`, and must make the same
    collectives on every rank, whatever they find. If one of the methods from `start` on raises, the audit turns itself
    off, and training goes on. A check's own hooks get that protection from `host.observing` or `host.run_local`.
    """

    name: ClassVar[str]  # Users see it in records and journals.
    needs_reduction: ClassVar[bool] = False  # If so, a step without a reduction lists the check as not judged.

    def __init__(self, host: Host) -> None:
        self.host, self.adapter = host, host.adapter
        self.reset()

    def reset(self) -> None:
        """Drop what is held for an audited step, and take any hooks off the model."""

    def outer_hooks(self, audited: AuditedStep | None) -> Hooks:
        """Watch other hook points, outside every patch. It is asked again whenever `audited` changes."""
        return ()

    def inner_hooks(self, audited: AuditedStep | None) -> Hooks:
        """Watch other hook points, inside every patch."""
        return ()

    def start(self, report: AuditReport) -> None:
        """Look at the engine once it is built. The report goes into the first step's record."""

    def before_unaudited_step(self) -> Discrepancy | None:
        """Return a fault that every rank finds by itself. This runs in nearly every step, so it must be cheap."""
        return None

    # An audited step calls these in turn. One that is skipped is reset without being judged.

    def prepare(self, audited: AuditedStep) -> None:
        """The coming step is audited, and its forwards have not begun."""

    def before_step(self, audited: AuditedStep) -> None:
        """The backwards are over, and neither DeepSpeed's step nor a patch on it has run."""

    def on_final_gradients(self, audited: AuditedStep) -> None:
        """The patches have prepared the step."""

    def before_inner_step(self, audited: AuditedStep, call: InnerStep) -> None:
        """The user's optimizer is about to step. ZeRO may call it several times in one step."""

    def after_inner_step(self) -> None:
        """The user's optimizer has stepped."""

    def judge(self, audited: AuditedStep, step: Step, report: AuditReport) -> None:
        """Judge the applied step, for this pipeline stage or tensor-parallel rank."""

    def judge_whole_model(self, step: Step, reports: Sequence[AuditReport]) -> list[Discrepancy]:
        """Return the faults that show only in the reports of all stages and tensor-parallel ranks together."""
        return []

    # A load calls these in turn. If it finds no checkpoint, it calls only the first.

    def before_load(self) -> None:
        """Nothing has been loaded yet."""

    def judge_load(self, load: Load, folder: Path, saved_config: Mapping[str, Any], report: AuditReport) -> None:
        """Judge a load that all ranks have made together. The first rank's report is the one that counts."""

    def after_load(self, audited: AuditedStep | None, record: AuditRecord | None) -> None:
        """`audited` is the next step, which is already prepared. `record` is None if the load was not judged."""
