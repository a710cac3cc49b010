"""Decides which patches a run gets, and why. It has no side effects and needs no torch, so `check` shares it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from .patches import PATCHES, Affected, Patch
from .patches.patch import ONLY_EXPLAINED, in_words
from .run_info import Config, Role, Run
from .settings import Settings
from .versions import LibraryVersions, is_tested


class PatchState(str, Enum):
    ACTIVE = "active"
    NOT_ON_RELEASE = "not needed on this release"
    NOT_FOR_CONFIG = "not needed for this config"
    DISABLED = "disabled"
    UNSUPPORTED = "unsupported"
    PENDING = "pending"


@dataclass(frozen=True)
class Decision:
    patch: Patch
    state: PatchState
    reason: str
    affects: tuple[Affected, ...] = ()  # These hold for the release, and for the run if there is one.
    stops: bool = False  # The run must not go on.


def plan(
    release: str, run: Run | None, settings: Settings, library_versions: LibraryVersions | None = None
) -> list[Decision]:
    """Returns a decision for each patch, in the catalogue's order. `library_versions` counts only without a run."""
    if run is not None:
        library_versions = run.library_versions
    disabled = roles_disabled(settings)
    return [_decide(patch, release, library_versions, run, settings, disabled) for patch in PATCHES]


def patches_for_any_run(release: str, settings: Settings) -> list[Patch]:
    """Returns those that the release and the settings allow, before anything is known of the run."""
    return [each.patch for each in plan(release, None, settings) if each.state is PatchState.PENDING]


def uniform_plan(state: PatchState, reason: str) -> list[Decision]:
    return [Decision(patch, state, reason) for patch in PATCHES]


def roles_disabled(settings: Settings) -> dict[Role, str]:
    """Maps each role that is lost to the name of a disabled patch that provides it."""
    return {role: patch.name for patch in PATCHES if _is_off(patch, settings) for role in patch.provides}


def repairs_nothing(settings: Settings) -> bool:
    return all(_is_off(patch, settings) for patch in PATCHES if patch.repairs)


def config_with_switches_off(config: Config, release: str, settings: Callable[[], Settings]) -> Config:
    """Returns the config for DeepSpeed to parse. `settings` may raise, so it is called only if a switch applies."""
    switches = [(patch, patch.turns_off) for patch in PATCHES if patch.turns_off and patch.turns_off.applies_to(config)]
    for patch, switch in switches:
        if _decide(patch, release, None, None, settings(), roles_disabled(settings())).state is PatchState.PENDING:
            config = switch.applied_to(config)
    return config


def _is_off(patch: Patch, settings: Settings) -> bool:
    return patch.name in settings.disable or (settings.observe and patch.repairs)


def _decide(
    patch: Patch,
    release: str,
    library_versions: LibraryVersions | None,
    run: Run | None,
    settings: Settings,
    disabled: dict[Role, str],
) -> Decision:
    if patch.name in settings.disable:
        return Decision(patch, PatchState.DISABLED, "listed in disable")
    if not settings.observe and (missing := [disabled[role] for role in patch.requires if role in disabled]):
        return Decision(patch, PatchState.DISABLED, f"needs {missing[0]}, which is disabled")
    forced = patch.name in settings.enable and patch.repairs
    on_release = tuple(each for each in patch.affects if each.covers(release, forced))
    if not on_release:
        return Decision(patch, PatchState.NOT_ON_RELEASE, f"affects {' and '.join(patch.releases)}")
    met = tuple(each for each in on_release if run is None or each.is_met_by(run))
    if not met:
        return Decision(patch, PatchState.NOT_FOR_CONFIG, f"concerns {in_words(on_release)}")
    wanted = dict.fromkeys(text for each in met for text in each.libraries)
    met = tuple(each for each in met if forced or each.fits(library_versions))
    if not met:
        return Decision(patch, PatchState.NOT_ON_RELEASE, f"affects {' and '.join(wanted)}")
    if not patch.repairs:
        return _without_repair(patch, release, settings, met)
    if settings.observe:
        return Decision(patch, PatchState.DISABLED, f"observe is on. {patch.summary}", met)
    if not (is_tested(release) or patch.harmless or forced):
        reason = (
            f"{patch.summary} The repair would do harm if {release}, which is untested, already has the fix. "
            f"Run `ds-gradfix verify`, and set enable={patch.name} if stock fails there."
        )
        return Decision(patch, PatchState.UNSUPPORTED, reason, met)
    if run is None:
        wait = "acts with or without an engine" if patch.process_hooks else "waits for an engine"
        return Decision(patch, PatchState.PENDING, f"{wait}; concerns {in_words(met)}", met)
    reason = f"{patch.summary} {ONLY_EXPLAINED}" if patch.only_explains else patch.summary
    return Decision(patch, PatchState.ACTIVE, reason, met)


def _without_repair(patch: Patch, release: str, settings: Settings, met: tuple[Affected, ...]) -> Decision:
    reason = f"{patch.summary} {patch.workaround}"
    # An untested release may have the fix, so a stop only warns there.
    would_stop = patch.stops and is_tested(release)
    if would_stop:
        reason = settings.word_stop(patch.name, reason)
    return Decision(patch, PatchState.UNSUPPORTED, reason, met, stops=would_stop and not settings.observe)
