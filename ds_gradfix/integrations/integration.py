"""The shape of an integration."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ..compat.hooks import HookPoint
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Role
from ..settings import Settings

Function = Callable[..., Any]


class Host(Protocol):
    """What the runtime does for an integration."""

    @property
    def on(self) -> bool:
        """A replacement stays in place when the integration is disabled, and may outlive unapply()."""

    def settings(self) -> Settings: ...

    def wrap(self, module: Any, path: str, around: Function) -> None:
        """Makes the method `path` of `module` call around(original, self, ...) while the integration is on."""

    def replace(self, module: Any, path: str, make: Callable[[Any], object]) -> None:
        """Replaces what is no method with make(what is there now). The replacement must ask `on` at each use."""

    def adapter_of(self, engine: Any) -> OptimizerAdapter | None: ...

    def reach(self, point: HookPoint[Any, Any], engine: Any) -> None:
        """Runs the engine's hooks on a hook point of the training loop. It also takes the engine's wrapper."""


@dataclass(frozen=True)
class Integration:
    name: str
    summary: str
    module: str  # `install` runs when this module is imported.
    install: Callable[[Any, Host], None]
    repairs: bool = False  # It changes the training, so it is off when every patch is.
    requires: tuple[Role, ...] = ()
