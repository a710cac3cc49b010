"""The plugin's state for one engine: its plan, and its chains of hooks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ..callbacks.auditor import Audit
from ..callbacks.base import Callback
from ..compat.hooks import HookPoint, Hooks
from ..compat.hooks.call import Chain, HookContext
from ..compat.optimizers.adapter import OptimizerAdapter
from ..plan import Decision, PatchState, uniform_plan
from ..run_info import Run
from ..settings import Settings
from .replacements import Replacements

# The state lives in vars(engine) and vars(optimizer), which no checkpoint holds. getattr would also ask the model.
KEY = "_ds_gradfix"


class EngineState:
    """It is made before the engine's __init__ runs. The adapter and the run stay None for an engine that has no
    optimizer, or one that is not covered. The callbacks exist from the end of that __init__."""

    def __init__(self, settings: Settings, replacements: Replacements, of_process: Mapping[str, HookContext]) -> None:
        self.process_contexts = of_process  # All engines share those of the hooks on the process.
        self.settings = settings
        self.replacements = replacements  # Only these dispatchers serve this engine.
        self.adapter: OptimizerAdapter | None = None
        self.optimizer: Any = None  # This was the engine's optimizer at the last look.
        self.is_in_step = False
        self.is_bypassed = False  # A step has gone past our hooks.
        self.run: Run | None = None
        self.decisions: list[Decision] = uniform_plan(PatchState.NOT_FOR_CONFIG, "this engine has no optimizer")
        self.callbacks: list[Callback] = []
        self.handshake_hooks: Hooks = ()
        self.chains: dict[HookPoint[Any, Any], Chain] = {}
        self.contexts: dict[str, HookContext] = {}  # Each owner of hooks has one, which outlasts a new plan.

    @property
    def audit(self) -> Audit | None:
        return next((each for each in self.callbacks if isinstance(each, Audit)), None)

    def times_acted(self) -> Counter[str]:
        return count_times_acted(self.contexts, self.process_contexts)

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return type(None), ()  # A pickle or a deep copy of the owner is stock, and loads without the plugin.


def count_times_acted(*tables: Mapping[str, HookContext]) -> Counter[str]:
    """Adds up each owner's interventions. One that has not acted is left out."""
    counts: Counter[str] = Counter()
    for context in (context for table in tables for context in table.values() if context.times_acted):
        counts[context.owner] += context.times_acted
    return counts


def state_of(owner: Any) -> EngineState | None:
    """Takes an engine or its optimizer wrapper. Returns None if the plugin is not serving it."""
    state = getattr(owner, "__dict__", {}).get(KEY)
    return state if state is not None and state.replacements.live else None


def adapter_of(engine: Any) -> OptimizerAdapter | None:
    state = state_of(engine)
    return state.adapter if state is not None else None
