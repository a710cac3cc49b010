"""How a patch is declared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property

from ..compat.engine import Engine
from ..compat.hooks import Hooks
from ..compat.hooks.calls import EngineBuild
from ..compat.hooks.process import ProcessHook
from ..run_info import Config, Feature, Harm, Role, Run, Symptom, lookup
from ..versions import OLDEST_RELEASE, LibraryVersions, may_be_within, tested_releases, within

EVERY_RELEASE = (f">={OLDEST_RELEASE}",)
ONLY_EXPLAINED = "The plugin ends such a run with an error that names the cause."

AroundBuild = Callable[[EngineBuild, Engine], AbstractContextManager[object]]


@dataclass(frozen=True)
class Affected:
    """A range of releases, the runs that meet a defect on them, and the hooks that repair those runs."""

    releases: tuple[str, ...]  # These version ranges stay open-ended while the newest release has the defect.
    condition: str  # This is `when` in words.
    when: Callable[[Run], bool]  # It must not read the release, or the matrix could not check that range.
    hooks: Hooks | Callable[[Run], Hooks] = ()
    name: str = ""  # If a patch has several of these, each scenario names the one that it proves.
    exact: bool = False  # The hooks fit only these releases' code, so even `enable` gives them to no other.
    libraries: tuple[str, ...] = ()  # The framework must have these versions, such as "accelerate<1.8".
    feature: Feature | None = None  # The model or the script must also show this.

    def is_met_by(self, run: Run) -> bool:
        """If only the config is known, the run may have any runtime feature."""
        return self.when(run) and (self.feature is None or run.features is None or self.feature in run.features)

    def holds_for(self, run: Run) -> bool:
        return self.covers(run.release) and self.fits(run.library_versions) and self.is_met_by(run)

    def fits(self, library_versions: LibraryVersions | None) -> bool:
        """Unknown library versions always fit."""
        return library_versions is None or all(map(library_versions.meets, self.libraries))

    def covers(self, release: str, forced: bool = False) -> bool:
        return within(release, *self.releases) if self.exact else forced or may_be_within(release, *self.releases)


@dataclass(frozen=True)
class ConfigSwitch:
    """A key of the config that a patch turns off.

    That happens before any engine exists, so the condition can only be about other keys of the config.
    """

    key: str  # This is a dotted path, such as "zero_optimization.overlap_comm".
    only_with: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # Each key must have one of its values.
    off: object = False
    on_by_default: bool = False  # DeepSpeed turns it on if the config leaves it out, or says "auto".
    only_if: Callable[[Config], bool] = lambda config: True  # It is for what `only_with` cannot say.

    def applies_to(self, config: Config) -> bool:
        section = self.key.rpartition(".")[0]
        if section and not isinstance(lookup(config, section, {}), Mapping):
            return False  # DeepSpeed still accepts "zero_optimization": true, which cannot hold a key.
        value = lookup(config, self.key, "auto")
        is_on = self.on_by_default if value == "auto" else value != self.off
        is_met = all(lookup(config, key) in values for key, values in self.only_with.items())
        return is_on and is_met and self.only_if(config)

    def applied_to(self, config: Config) -> Config:
        """Returns a copy, because the config and its sections are the user's own dicts."""
        return _with_value(config, self.key, self.off)


def _with_value(config: Config, path: str, value: object) -> Config:
    key, _, rest = path.partition(".")
    return {**config, key: _with_value(config.get(key) or {}, rest, value) if rest else value}


@dataclass(frozen=True)
class Patch:
    """A known defect of DeepSpeed's, and what the plugin does about it.

    A patch with a `workaround` repairs nothing: it warns, or with `stops` it raises. Any other patch is a repair.
    """

    name: str
    summary: str  # One sentence tells the user what the defect does to training.
    affects: tuple[Affected, ...]  # The hooks of an earlier one run around those of a later one.
    precondition: str = ""  # If the config alone does not cause the defect, this completes "Only if ...".
    workaround: str = ""  # It tells the user what to change.
    stops: bool = False
    only_explains: bool = False  # Its hooks make no run train. They turn a hang into an error that names the cause.
    harmless: bool = True  # It leaves a release right that already has the fix.
    provides: tuple[Role, ...] = ()
    wraps: tuple[Role, ...] = ()  # On a shared hook point, its hooks must run around those with these roles.
    requires: tuple[Role, ...] = ()  # It is unsafe if a patch with one of these roles is disabled.
    symptoms: tuple[Symptom, ...] = ()  # The audit sees the defect as one of these.
    alters_resume: str = ""  # It tells the user what changes for a run that resumes from a stock checkpoint.
    enlarges_steps: bool = False  # That change is by a factor which is not known, so such a resume is stopped.
    fits_stocks_state: bool = False  # Its hooks rescale the optimizer state of such a checkpoint.
    enlarges_gradients: bool = False  # It may, when it acts. The first update after such a resume measures that.
    precaution: bool = False  # It cannot tell when it has made a difference, so it never calls acted().
    on_cpu: bool = True  # CPU ranks can show the defect without a compiler, so the matrix measures its releases.
    harm: Harm = Harm.WRONG
    always_affects: tuple[Affected, ...] = ()  # These ordinary runs surely meet the precondition. `check` reads it.
    often_affects: tuple[Affected, ...] = ()  # These may well meet it. Each `condition` completes "Only if ...".
    spares_trainer: bool = False  # Under Trainer, no other run meets the precondition.
    # These act before the run is known, so the plan judges them by the release and the settings alone.
    around_build: AroundBuild | None = None  # It wraps engine.__init__.
    around_build_if_enabled: AroundBuild | None = None  # This replaces it if `enable` lists the patch.
    process_hooks: tuple[ProcessHook, ...] = ()  # They also run where no engine trains, as under zero.Init.
    turns_off: ConfigSwitch | None = None
    observes: bool = False  # Its process hooks also run under `observe`, and then only say what they would do.

    @property
    def repairs(self) -> bool:
        return not self.workaround

    @cached_property
    def releases(self) -> tuple[str, ...]:
        """The version ranges in `affects`, oldest first, without those that lie inside another."""
        ranges = dict.fromkeys(text for each in self.affects for text in each.releases)
        members = {text: {release for release in tested_releases() if within(release, text)} for text in ranges}
        widest = [text for text in ranges if not any(members[text] < other for other in members.values())]
        return tuple(sorted(widest, key=lambda text: [release not in members[text] for release in tested_releases()]))

    @cached_property
    def libraries(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(text for each in self.affects for text in each.libraries))

    def needed(self, run: Run) -> bool:
        return any(each.holds_for(run) for each in self.affects)

    def always_affects_run(self, run: Run) -> bool:
        """Whether this run meets the defect with nothing special in its model, script or data."""
        sure = self.always_affects if self.always_affects or self.precondition else self.affects
        return any(each.feature is None and each.holds_for(run) for each in sure) and self.needed(run)


def in_words(affects: Iterable[Affected]) -> str:
    return ", or ".join(each.condition for each in affects)


def hooks_of(affects: Iterable[Affected], run: Run) -> Hooks:
    """A hook that several of them share is listed once."""
    hooks = (hook for each in affects for hook in (each.hooks(run) if callable(each.hooks) else each.hooks))
    return list(dict.fromkeys(hooks))
