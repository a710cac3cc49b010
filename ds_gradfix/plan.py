"""Release + facts about a run + settings -> which patches, and why. Pure, and free of torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

from .facts import ANY_RELEASE, Run, is_tested, may_be_within
from .patches import PATCHES, Patch
from .settings import Settings


class State(str, Enum):
    ACTIVE = "active"
    NOT_ON_RELEASE = "not needed on this release"
    NOT_FOR_CONFIG = "not needed for this config"
    DISABLED = "disabled"
    UNSUPPORTED = "unsupported"
    PENDING = "pending"


@dataclass(frozen=True)
class Decision:
    patch: Patch
    state: State
    reason: str


def plan(release: str, run: Run | None, settings: Settings) -> list[Decision]:
    """One decision per patch, in the order in which they wrap. Without a run, only the release is judged."""
    return [Decision(patch, *_decide(patch, release, run, settings)) for patch in PATCHES]


def uniform_plan(state: State, reason: str) -> list[Decision]:
    return [Decision(patch, state, reason) for patch in PATCHES]


def _decide(patch: Patch, release: str, run: Run | None, settings: Settings) -> tuple[State, str]:
    if patch.name in settings.disable:
        return State.DISABLED, "listed in disable"
    if missing := [name for name in patch.requires if name in settings.disable]:
        return State.DISABLED, f"needs {missing[0]}, which is disabled"
    forced = patch.name in settings.enable and patch.repairs
    if not (forced or may_be_within(release, *patch.releases)):
        return State.NOT_ON_RELEASE, f"affects {' and '.join(patch.releases)}"
    if run is not None and not patch.needed(replace(run, release=ANY_RELEASE) if forced else run):
        return State.NOT_FOR_CONFIG, f"concerns {patch.trigger}"
    if not patch.repairs:
        return State.UNSUPPORTED, f"{patch.summary} {patch.way_round}"
    if not (is_tested(release) or patch.harmless or forced):
        return State.UNSUPPORTED, (
            f"{patch.summary} The repair would do harm if {release}, which is untested, already has the fix. "
            f"Run `ds-gradfix verify`, and set enable={patch.name} if stock fails there."
        )
    if run is None:
        return State.PENDING, f"waits for an engine; concerns {patch.trigger}"
    return State.ACTIVE, patch.summary
