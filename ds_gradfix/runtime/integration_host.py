"""Decides whether each integration is on, and gives it its access to the runtime."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..compat.hooks import HookPoint
from ..compat.optimizers.adapter import OptimizerAdapter
from ..integrations import Integration
from ..plan import repairs_nothing, roles_disabled
from ..settings import Settings
from .dispatch import Function, reach
from .replacements import Replacements
from .state import EngineState, adapter_of, state_of


def why_disabled(integration: Integration, settings: Settings) -> str | None:
    if integration.name in settings.disable:
        return "listed in disable"
    if integration.repairs and repairs_nothing(settings):
        return f"it changes training, and {'observe is on' if settings.observe else 'every patch is disabled'}"
    disabled = roles_disabled(settings)
    return next(
        (f"needs {disabled[role]}, which is disabled" for role in integration.requires if role in disabled), None
    )


@dataclass
class IntegrationHost:
    """Implements `integrations.integration.Host`."""

    integration: Integration
    replacements: Replacements
    settings: Callable[[], Settings]  # A later apply() may change them.
    follow_facts: Callable[[EngineState], None]

    @property
    def on(self) -> bool:
        return self.replacements.live and why_disabled(self.integration, self.settings()) is None

    def replace(self, module: Any, path: str, make: Callable[[Any], object]) -> None:
        self.replacements.wrap(module, path, make)

    def wrap(self, module: Any, path: str, around: Function) -> None:
        def make(original: Function) -> Function:
            @functools.wraps(original)
            def method(*args: Any, **kwargs: Any) -> Any:
                return around(original, *args, **kwargs) if self.on else original(*args, **kwargs)

            return method

        self.replace(module, path, make)

    def adapter_of(self, engine: Any) -> OptimizerAdapter | None:
        return adapter_of(engine)

    def reach(
        self, point: HookPoint[Any, Any], engine: Any, function: Function = lambda: None, /, *args: Any, **kwargs: Any
    ) -> Any:
        state = state_of(engine)
        owners = (state.adapter.engine.raw, state.adapter.wrapper) if state and state.adapter else ()
        if state is None or not any(engine is each for each in owners):
            return function(*args, **kwargs)
        result = reach(point, state, function, *args, **kwargs)
        self.follow_facts(state)
        return result
