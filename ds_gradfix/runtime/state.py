"""The plugin's state for one engine: its plan, and its chains of hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..callbacks.auditor import Audit
from ..callbacks.base import Callback
from ..compat.hooks.call import Chain, HookContext
from ..compat.hooks.points import HookPoint, Hooks
from ..compat.optimizers.adapter import OptimizerAdapter
from ..plan import Decision, PatchState, uniform_plan
from ..run_info import Run
from ..settings import Settings
from .replacements import Replacements

# In vars(engine) and vars(optimizer), which no checkpoint holds. getattr would fall through to the model.
KEY = "_ds_gradfix"


class EngineState:
    def __init__(self, settings: Settings, replacements: Replacements) -> None:
        self.settings = settings
        self.replacements = replacements  # the dispatchers that serve this engine
        self.adapter: OptimizerAdapter | None = None
        self.optimizer: Any = None  # the engine's, when it was last looked at
        self.is_bypassed = False  # A step has gone past our hooks.
        self.run: Run | None = None
        self.decisions: list[Decision] = uniform_plan(PatchState.NOT_FOR_CONFIG, "this engine has no optimizer")
        self.callbacks: list[Callback] = []
        self.audit: Audit | None = None
        self.handshake_hooks: Hooks = ()
        self.chains: dict[HookPoint[Any, Any], Chain] = {}
        self.contexts: dict[str, HookContext] = {}  # by owner; they outlast a new plan

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return type(None), ()  # a pickle or a deep copy of the owner is stock, and loads without the plugin


def state_of(owner: Any) -> EngineState | None:
    """For an engine or its optimizer wrapper; None if the plugin is not serving it."""
    state = getattr(owner, "__dict__", {}).get(KEY)
    return state if state is not None and state.replacements.live else None


def adapter_of(engine: Any) -> OptimizerAdapter | None:
    state = state_of(engine)
    return state.adapter if state is not None else None
