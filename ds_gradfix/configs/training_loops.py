"""The training loops that a config may run under: Trainer, an accelerate loop, or the script's own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..run_info import Framework, Run, lookup
from ..versions import LibraryVersions
from .meaning import MANY_STEPS
from .values import AUTO, Config

TRAINER, ACCELERATE, SCRIPT = "trainer", "accelerate", "deepspeed"
KINDS = {TRAINER: "Trainer", ACCELERATE: "an accelerate loop", SCRIPT: "a plain DeepSpeed loop"}
LIBRARIES = {TRAINER: ("transformers", "accelerate"), ACCELERATE: ("accelerate",), SCRIPT: ()}
# Only Trainer and accelerate fill in an "auto" in these places.
_FILLED_IN = ("gradient_accumulation_steps", "gradient_clipping", "train_batch_size", "fp16.enabled", "bf16.enabled")
# An unknown version is tried as both. The first has every defect, and the second only those that were never fixed.
_ANY_VERSION, _NEWEST_VERSION = "unknown", "999"


@dataclass(frozen=True)
class PossibleLoop:
    """A kind of training loop, with one choice for each thing that is not known about it."""

    kind: str
    versions: LibraryVersions
    lost_accumulation: int = 0  # The script asks for this many steps, but the config has no key to take them.
    assumptions: frozenset[str] = frozenset()  # These words tell it from the other loops of its kind.

    def around(self, run: Run) -> Run:
        """Return the run as it would be inside this loop."""
        if self.kind == SCRIPT:
            return run
        framework = Framework(
            is_trainer=self.kind == TRAINER,
            library_versions=self.versions,
            accumulation_steps=self.lost_accumulation or run.accumulation_steps,
            count_is_lost=bool(self.lost_accumulation),
            schedule=run.recipe.schedule,
            optim=run.recipe.optim,
        )
        return replace(run, framework=framework)


def possible_kinds(config: Config, versions: LibraryVersions, under_accelerate: bool) -> tuple[str, ...]:
    if under_accelerate or any(lookup(config, path) == AUTO for path in _FILLED_IN):
        return (ACCELERATE,) if versions.accelerate and not versions.transformers else (TRAINER, ACCELERATE)
    installed = {TRAINER: versions.transformers, ACCELERATE: any(versions), SCRIPT: True}
    return tuple(kind for kind in KINDS if installed[kind])


def possible_loops(
    kinds: Sequence[str], config: Config, versions: LibraryVersions, asked_steps: int | None
) -> Iterator[PossibleLoop]:
    """`asked_steps` is the script's number of accumulation steps, if a recipe tells it."""
    lost_counts: dict[int, tuple[str, ...]] = {0: ()}
    if "gradient_accumulation_steps" not in config and config.get("train_batch_size", AUTO) == AUTO:
        if asked_steps is None:
            lost_counts[MANY_STEPS] = ("gradient accumulation",)
        elif asked_steps > 1:
            lost_counts = {asked_steps: ()}
    for kind in kinds:
        if kind == SCRIPT:
            yield PossibleLoop(kind, versions)
            continue
        unknown = [name for name in LIBRARIES[kind] if getattr(versions, name) is None]
        version_choices = {
            versions._replace(**dict.fromkeys(unknown, _ANY_VERSION)): (f"some versions of {' and '.join(unknown)}",),
            versions._replace(**dict.fromkeys(unknown, _NEWEST_VERSION)): (),  # With none unknown, only this is left.
        }
        for chosen, about_versions in version_choices.items():
            for steps, about_steps in lost_counts.items():
                yield PossibleLoop(kind, chosen, steps, frozenset((*about_versions, *about_steps)))


def describe_loops(some: Sequence[PossibleLoop], every: Sequence[PossibleLoop]) -> str:
    """Say what sets `some` apart, in words that can follow "Only". Return "" if nothing does."""
    limits = {}
    for kind in dict.fromkeys(each.kind for each in some):
        shared = frozenset.intersection(*(each.assumptions for each in some if each.kind == kind))
        limits[kind] = f" with {' and '.join(sorted(shared))}" if shared else ""
    if len(set(limits.values())) > 1:
        return ", or ".join(f"under {KINDS[kind]}{limit}" for kind, limit in limits.items())
    limit = limits[some[0].kind]
    if set(limits) == {each.kind for each in every}:
        return limit.strip()
    return f"under {' or '.join(KINDS[kind] for kind in limits)}{limit}"
