"""The ways in which a config's engine may be driven: by Trainer, by an accelerate loop, or by the script itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..run_info import Framework, Run
from ..versions import LibraryVersions
from .meaning import MANY_STEPS
from .values import AUTO, Config, lookup

TRAINER, ACCELERATE, SCRIPT = "trainer", "accelerate", "deepspeed"
KINDS = {TRAINER: "Trainer", ACCELERATE: "an accelerate loop", SCRIPT: "a plain DeepSpeed loop"}
_FILLED_IN = ("gradient_accumulation_steps", "gradient_clipping", "train_batch_size", "fp16.enabled", "bf16.enabled")
_ANY_VERSION, _NEWEST_VERSION = "unknown", "999"  # the first has every defect, and the second only the lasting ones


@dataclass(frozen=True)
class PossibleLoop:
    kind: str
    library_versions: LibraryVersions
    lost_steps: int = 0  # the accumulation that it asks for, where the config has no count
    proviso: frozenset[str] = frozenset()  # what was assumed to tell it from others of its kind

    def drive(self, run: Run) -> Run:
        if self.kind == SCRIPT:
            return run
        steps, is_lost = self.lost_steps or run.accumulation_steps, bool(self.lost_steps)
        return replace(
            run, framework=Framework(self.kind == TRAINER, self.library_versions, steps, count_is_lost=is_lost)
        )


def possible_kinds(config: Config, library_versions: LibraryVersions, under_accelerate: bool) -> tuple[str, ...]:
    """An "auto" in these places is filled in only by Trainer and accelerate."""
    if under_accelerate or any(lookup(config, path) == AUTO for path in _FILLED_IN):
        return (
            (ACCELERATE,)
            if library_versions.accelerate and not library_versions.transformers
            else (TRAINER, ACCELERATE)
        )
    installed = {TRAINER: library_versions.transformers, ACCELERATE: any(library_versions), SCRIPT: True}
    return tuple(kind for kind in KINDS if installed[kind])


def training_loops_of(
    kinds: Sequence[str], config: Config, library_versions: LibraryVersions, asked_steps: int | None
) -> Iterator[PossibleLoop]:
    """`asked_steps` is the script's accumulation, if a recipe tells it."""
    counts: dict[int, tuple[str, ...]] = {0: ()}
    if "gradient_accumulation_steps" not in config and config.get("train_batch_size", AUTO) == AUTO:
        if asked_steps is None:
            counts[MANY_STEPS] = ("gradient accumulation",)
        elif asked_steps > 1:
            counts = {asked_steps: ()}
    for kind in kinds:
        if kind == SCRIPT:
            yield PossibleLoop(kind, library_versions)
            continue
        unknown = [
            name for name in LibraryVersions._fields[kind != TRAINER :] if getattr(library_versions, name) is None
        ]
        stacks = {
            library_versions._replace(**dict.fromkeys(unknown, _ANY_VERSION)): (
                f"some versions of {' and '.join(unknown)}",
            ),
            library_versions._replace(**dict.fromkeys(unknown, _NEWEST_VERSION)): (),
        }
        for versions, about_versions in stacks.items():
            for steps, about_steps in counts.items():
                yield PossibleLoop(kind, versions, steps, frozenset((*about_versions, *about_steps)))


def name_training_loops(some: Sequence[PossibleLoop], every: Sequence[PossibleLoop]) -> str:
    """What sets `some` apart. It completes "Only ...", and is empty if nothing does."""
    parts = {}
    for kind in dict.fromkeys(each.kind for each in some):
        shared = frozenset.intersection(*(each.proviso for each in some if each.kind == kind))
        parts[kind] = f" with {' and '.join(sorted(shared))}" if shared else ""
    if len(provisos := set(parts.values())) == 1:
        are_all = set(parts) == {each.kind for each in every}
        return (f"under {' or '.join(KINDS[kind] for kind in parts)}" * (not are_all) + provisos.pop()).strip()
    return ", or ".join(f"under {KINDS[kind]}{proviso}" for kind, proviso in parts.items())
