"""The plugin's state for one engine: its plan, its chains of hooks, and its last step."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..compat.adapter import OptimizerAdapter
from ..compat.call import Chain, HookContext, Hooks
from ..compat.seams import Seam
from ..diagnose.watcher import Watcher
from ..facts import Run
from ..plan import Decision, State, uniform_plan
from ..settings import Settings
from .replacements import Replacements

if TYPE_CHECKING:
    from .records import StepRecord

# In vars(engine) and vars(optimizer), which no checkpoint holds. getattr would fall through to the model.
KEY = "_ds_gradfix"


class EngineState:
    def __init__(self, settings: Settings, replacements: Replacements) -> None:
        self.settings = settings
        self.replacements = replacements  # the dispatchers that serve this engine
        self.adapter: OptimizerAdapter | None = None
        self.run: Run | None = None
        self.decisions: list[Decision] = uniform_plan(State.NOT_FOR_CONFIG, "this engine has no optimizer")
        self.chains: dict[Seam, Chain] = {}
        self.contexts: dict[str, HookContext] = {}
        self.last_step: StepRecord | None = None
        self.peak_norm: float | None = None  # the largest finite one since Trainer last logged
        self.watchers: list[Watcher] = []

    def add_hooks(self, owner: str, hooks: Hooks, outermost: bool = False) -> None:
        """By default they stand inside all that were added earlier."""
        context = self.contexts.setdefault(owner, HookContext(self.settings))
        for seam, hook in hooks.items():
            chain, link = self.chains.get(seam, ()), (hook, context)
            self.chains[seam] = (link, *chain) if outermost else (*chain, link)

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return type(None), ()  # a pickle or a deep copy of the owner is stock, and loads without the plugin


def state_of(owner: Any) -> EngineState | None:
    """For an engine or its optimizer wrapper; None if the plugin is not serving it."""
    state = getattr(owner, "__dict__", {}).get(KEY)
    return state if state is not None and state.replacements.live else None
