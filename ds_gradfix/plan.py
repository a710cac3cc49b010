"""Release + facts about a run + settings -> which patches, and why. Pure, and free of torch."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from .facts import Job, Run, Stack, is_tested
from .patches import PATCHES, Affected, Patch
from .patches.patch import in_words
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
    affects: tuple[Affected, ...] = ()  # those that the release has, and that the run meets if there is one


def plan(release: str, run: Run | None, settings: Settings, stack: Stack | None = None) -> list[Decision]:
    """One decision per patch, in the order in which they wrap. Without a run, only the release and `stack` count."""
    disabled, stack = jobs_disabled(settings), run.stack if run else stack
    return [_decide(patch, release, stack, run, settings, disabled) for patch in PATCHES]


def uniform_plan(state: State, reason: str) -> list[Decision]:
    return [Decision(patch, state, reason) for patch in PATCHES]


def jobs_disabled(settings: Settings) -> dict[Job, str]:
    """Each with the name of a disabled patch that does it."""
    return {job: patch.name for patch in PATCHES if _is_off(patch, settings) for job in patch.does}


def repairs_nothing(settings: Settings) -> bool:
    return all(_is_off(patch, settings) for patch in PATCHES if patch.repairs and not patch.opt_in)


def _is_off(patch: Patch, settings: Settings) -> bool:
    return patch.name in settings.disable or (settings.observe and patch.repairs)


def _decide(
    patch: Patch, release: str, stack: Stack | None, run: Run | None, settings: Settings, disabled: dict[Job, str]
) -> Decision:
    if patch.name in settings.disable:
        return Decision(patch, State.DISABLED, "listed in disable")
    if not settings.observe and (missing := [disabled[job] for job in patch.needs if job in disabled]):
        return Decision(patch, State.DISABLED, f"needs {missing[0]}, which is disabled")
    forced = patch.name in settings.enable and patch.repairs
    on_release = tuple(each for each in patch.affects if each.covers(release, forced))
    if not on_release:
        return Decision(patch, State.NOT_ON_RELEASE, f"affects {' and '.join(patch.releases)}")
    met = tuple(each for each in on_release if run is None or each.is_met_by(run))
    if not met:
        return Decision(patch, State.NOT_FOR_CONFIG, f"concerns {in_words(on_release)}")
    if patch.opt_in and not forced:
        return Decision(patch, State.DISABLED, f"off unless it is listed in enable. {patch.summary}")
    wanted = dict.fromkeys(text for each in met for text in each.libraries)
    met = tuple(each for each in met if forced or each.fits(stack))
    if not met:
        return Decision(patch, State.NOT_ON_RELEASE, f"affects {' and '.join(wanted)}")
    if not patch.repairs:
        return Decision(patch, State.UNSUPPORTED, f"{patch.summary} {patch.workaround}", met)
    if settings.observe:
        return Decision(patch, State.DISABLED, f"observe is on. {patch.summary}", met)
    if not (is_tested(release) or patch.harmless or forced):
        reason = (
            f"{patch.summary} The repair would do harm if {release}, which is untested, already has the fix. "
            f"Run `ds-gradfix verify`, and set enable={patch.name} if stock fails there."
        )
        return Decision(patch, State.UNSUPPORTED, reason, met)
    if run is None:
        return Decision(patch, State.PENDING, f"waits for an engine; concerns {in_words(met)}", met)
    return Decision(patch, State.ACTIVE, patch.summary, met)
