"""The shape of an integration."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ..compat.hooks.points import HookPoint
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Role
from ..settings import Settings

Function = Callable[..., Any]


class Host(Protocol):
    """What the runtime does for an integration."""

    @property
    def on(self) -> bool:
        """Ask at each call: a wrapper stays in place when the integration is disabled, and may outlive unapply()."""

    def settings(self) -> Settings: ...

    def wrap(self, module: Any, path: str, make: Callable[[Any], object]) -> None:
        """Replaces `path` in `module` with make(what is there now)."""

    def adapter_of(self, engine: Any) -> OptimizerAdapter | None: ...

    def reach(self, point: HookPoint[Any, Any], engine: Any) -> None:
        """Runs the engine's hooks on a seam of the framework's loop. It may be given anything else, and skips that."""


@dataclass(frozen=True)
class Integration:
    name: str
    summary: str
    module: str  # whose import sets it off
    install: Callable[[Any, Host], None]
    repairs: bool = False  # it changes training, so it is off when every patch is
    requires: tuple[Role, ...] = ()
