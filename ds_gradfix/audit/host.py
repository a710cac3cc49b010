"""What the audit's code may ask of the callback that runs it."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Protocol, TypeVar

from ..compat.hooks import Call
from ..compat.optimizers.adapter import OptimizerAdapter
from ..fingerprint.layout import Exchange
from ..run_info import Run, Symptom
from ..settings import Settings
from ..utils.types import Arguments, Tensor
from .record import Discrepancy

Result = TypeVar("Result")
CallType = TypeVar("CallType", bound=Call)


class Host(Protocol):
    """`callbacks.auditor.Audit` implements this, and inherits most of it from `Callback`."""

    adapter: OptimizerAdapter
    run: Run
    settings: Settings
    backward_count: int

    @property
    def exchange(self) -> Exchange: ...

    @property
    def reported(self) -> Container[tuple[str, Symptom]]: ...

    def names(self) -> Mapping[Tensor, str]: ...

    def applied_patches(self) -> list[str]: ...

    def run_local(
        self, work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result | None: ...

    def run_collective(self, work: Callable[[], Result], /) -> Result | None: ...

    def observing(self, before: Callable[[CallType], object], /) -> Callable[[CallType, OptimizerAdapter], object]: ...

    def renew_hooks(self) -> None: ...

    def report_now(self, fault: Discrepancy | None) -> None: ...
