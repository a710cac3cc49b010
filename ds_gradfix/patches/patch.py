"""The shape of a patch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

from ..compat.hooks.calls import EngineBuild
from ..compat.hooks.points import Hooks
from ..run_info import Feature, Harm, Role, Run, Symptom
from ..versions import OLDEST_RELEASE, LibraryVersions, may_be_within, tested_releases, within

EVERY_RELEASE = (f">={OLDEST_RELEASE}",)


@dataclass(frozen=True)
class Affected:
    """Some releases, the runs that meet the defect on them, and the hooks that repair those."""

    releases: tuple[str, ...]  # version ranges; open-ended while the newest release has the defect
    condition: str  # `when` in words
    when: Callable[[Run], bool]  # it never looks at the release, or the matrix could not see that range
    hooks: Hooks | Callable[[Run], Hooks] = ()
    name: str = ""  # where a patch has several; its scenarios say which one they prove
    exact: bool = False  # the hooks fit only these releases' code, so no neighbour gets them, and `enable` does not
    libraries: tuple[str, ...] = ()  # for a defect between DeepSpeed and a framework, such as "accelerate<1.8"
    feature: Feature | None = None  # what the model or the script must show as well
    only_guards: bool = False  # most runs that meet it were right on stock too, so `alters_resume` is not for them

    def is_met_by(self, run: Run) -> bool:
        """A config alone does not rule out a trait."""
        return self.when(run) and (self.feature is None or run.features is None or self.feature in run.features)

    def holds_for(self, run: Run) -> bool:
        return self.covers(run.release) and self.fits(run.library_versions) and self.is_met_by(run)

    def fits(self, library_versions: LibraryVersions | None) -> bool:
        """None is for a run whose stack is not known."""
        return library_versions is None or all(map(library_versions.meets, self.libraries))

    def covers(self, release: str, forced: bool = False) -> bool:
        return within(release, *self.releases) if self.exact else forced or may_be_within(release, *self.releases)


@dataclass(frozen=True)
class Patch:
    name: str
    summary: str  # the effect on training, in one sentence
    affects: tuple[Affected, ...]  # the hooks of an earlier one stand outside those of a later one
    precondition: str = ""  # what must also happen in the run, if the config alone does not bring the defect about
    workaround: str = ""  # given only for a defect that is reported, and not repaired
    harmless: bool = True  # it leaves a release right that already has the fix
    provides: tuple[Role, ...] = ()
    wraps: tuple[Role, ...] = ()  # on a shared seam, its hooks must run around those that do these
    requires: tuple[Role, ...] = ()  # it is unsafe if a patch that does one of these is disabled
    symptoms: tuple[Symptom, ...] = ()  # how the audit sees the defect
    opt_in: bool = False  # it is off, and silent, unless `enable` lists it
    alters_resume: str = ""  # what changes for a run that goes on from stock's checkpoint, in one sentence
    precaution: bool = False  # it cannot tell when it has made a difference, so it counts nothing
    on_cpu: bool = True  # CPU ranks can show the defect, so the matrix measures its releases
    harm: Harm = Harm.WRONG
    # For `check`: the ordinary runs that it surely strikes, and whether it spares all others of Trainer's.
    always_affects: tuple[Affected, ...] = ()
    spares_trainer: bool = False
    # It stands around the engine's __init__, so only the release and the settings decide on it.
    around_build: Callable[[EngineBuild], AbstractContextManager[object]] | None = None

    @property
    def repairs(self) -> bool:
        return not self.workaround

    @cached_property
    def releases(self) -> tuple[str, ...]:
        """The ranges of all that it affects, without those that lie inside another."""
        ranges = dict.fromkeys(text for each in self.affects for text in each.releases)
        members = {text: {release for release in tested_releases() if within(release, text)} for text in ranges}
        widest = [text for text in ranges if not any(members[text] < other for other in members.values())]
        return tuple(sorted(widest, key=lambda text: [release not in members[text] for release in tested_releases()]))

    @cached_property
    def libraries(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(text for each in self.affects for text in each.libraries))

    @cached_property
    def trigger(self) -> str:
        return in_words(self.affects)

    def needed(self, run: Run) -> bool:
        return any(each.holds_for(run) for each in self.affects)

    def always_affects_run(self, run: Run) -> bool:
        """Whether the defect comes about in this run with nothing special in its model, script or data."""
        sure = self.always_affects if self.always_affects or self.precondition else self.affects
        return any(each.feature is None and each.holds_for(run) for each in sure) and self.needed(run)


def in_words(affects: Iterable[Affected]) -> str:
    return ", or ".join(each.condition for each in affects)


def hooks_of(affects: Iterable[Affected], run: Run) -> Hooks:
    """A hook that several of them share is there once."""
    hooks = (hook for each in affects for hook in (each.hooks(run) if callable(each.hooks) else each.hooks))
    return list(dict.fromkeys(hooks))
