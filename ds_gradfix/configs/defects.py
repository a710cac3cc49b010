"""Runs the plan on every completion of a config, and sums up each patch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..facts import Run
from ..patches.patch import in_words as conditions_of
from ..plan import Decision, State, plan
from ..settings import Settings
from .completions import Completion
from .conditions import Conditions, in_words


@dataclass(frozen=True)
class Defect:
    name: str
    effect: str
    certain: bool  # every completion of the config meets it
    condition: str  # if not, which ones do
    depends_on: tuple[str, ...]  # the facts that the condition names
    occasion: str  # what must also happen while it trains
    needs_parallelism: bool  # MoE, a pipeline, or tensor or sequence parallelism that the config does not show
    repaired: bool
    remedy: str  # if not, what to do
    needs_trait: bool = False  # something in the model or the script that no config shows; `occasion` says what

    @property
    def fails(self) -> bool:
        # Or every config on such a release would fail, for a kind of model that few train.
        return not (self.repaired or self.needs_parallelism or self.needs_trait)


def find_defects(
    completions: Sequence[Completion],
    release: str,
    settings: Settings,
    driven: Callable[[Run], list[Run]] = lambda run: [],
) -> list[Defect]:
    """The surest come first, and among equals those that are not repaired. `driven` puts a run under each framework."""
    # Default settings tell which defects are met, since the plan does not ask that about a disabled patch.
    hits: dict[str, list[int]] = {}
    runs = [[each.run, *driven(each.run)] for each in completions]
    for index, (alone, *under_frameworks) in enumerate(runs):
        for decision in plan(release, alone, Settings()):
            when_driven = decision.patch.libraries and any(map(decision.patch.needed, under_frameworks))
            if when_driven or decision.state in (State.ACTIVE, State.UNSUPPORTED):
                hits.setdefault(decision.patch.name, []).append(index)
    conditions = Conditions(completions)
    defects = []
    for name, positions in hits.items():
        plans = ((run, plan(release, run, settings)) for run in runs[positions[0]])
        own = [(run, each) for run, decisions in plans for each in decisions if each.patch.name == name]
        met = [each for run, each in own if each.patch.needed(run)]
        decision, occasion = met[0], met[0].patch.occasion
        if decision.patch.libraries and (affects := [affected for each in met for affected in each.affects]):
            occasion = f"the run uses {conditions_of({each.name: each for each in affects}.values())}" + (
                occasion and f", and {occasion}"
            )
        traits = [affected.trait for each in met for affected in each.affects]
        if needs_trait := bool(traits) and all(traits):
            shown = ", or ".join(dict.fromkeys(trait.value for trait in traits if trait))
            occasion = shown + (occasion and f", and {occasion}")
        cases = conditions.cases(positions)
        defects.append(
            Defect(
                name=name,
                effect=decision.patch.summary,
                certain=not cases,
                condition=in_words(cases),
                depends_on=tuple(dict.fromkeys(fact for case in cases for fact in case)),
                occasion=occasion,
                needs_trait=needs_trait,
                needs_parallelism=bool(cases) and not any(completions[index].plain_model for index in positions),
                repaired=decision.state is State.ACTIVE,
                remedy=_remedy(decision),
            )
        )
    return sorted(defects, key=_rank)


def _rank(each: Defect) -> tuple[bool, ...]:
    return each.needs_parallelism or each.needs_trait, not each.certain, each.repaired, bool(each.occasion)


def _remedy(decision: Decision) -> str:
    if decision.state is State.ACTIVE:
        return ""
    if not decision.patch.repairs:
        return decision.patch.workaround
    if decision.state is State.DISABLED:
        return f"DS_GRADFIX_DISABLE turns the patch off ({decision.reason})."
    return decision.reason.removeprefix(decision.patch.summary).strip()
