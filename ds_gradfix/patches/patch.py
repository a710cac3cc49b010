"""The shape of a patch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..compat.call import Hooks
from ..facts import OLDEST_RELEASE, Run

EVERY_RELEASE = (f">={OLDEST_RELEASE}",)


@dataclass(frozen=True)
class Patch:
    name: str
    summary: str  # the effect on training, in one sentence
    releases: tuple[str, ...]  # version ranges; open-ended while the newest release has the defect
    trigger: str  # `needed` in words
    needed: Callable[[Run], bool]
    hooks: Hooks | Callable[[Run], Hooks] | None = None  # None for a defect that is only reported
    occasion: str = ""  # what must also happen in the run, if the config alone does not bring the defect about
    requires: tuple[str, ...] = ()  # patches without which this one is unsafe
    way_round: str = ""  # what a user can do instead, where there are no hooks
    harmless: bool = True  # it leaves a release right that already has the fix

    @property
    def repairs(self) -> bool:
        return self.hooks is not None

    def hooks_for(self, run: Run) -> Hooks:
        return self.hooks(run) if callable(self.hooks) else self.hooks or {}
