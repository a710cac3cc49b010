"""Runs the plan on every completion of a config, and sums up each patch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..patches.patch import Patch
from ..patches.patch import in_words as conditions_of
from ..plan import Decision, PatchState, plan
from ..run_info import Harm, Run
from ..settings import Settings
from .completions import Completion
from .conditions import Conditions, in_words
from .training_loops import PossibleLoop, name_training_loops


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
    harm: str = "wrong"  # ruin, wrong, slight or report
    outlook: str = "could"  # "will" in every ordinary run of the config, "depends" in some, "could" in none
    strikes_when: str = ""  # for "depends": in which
    stops: bool = False  # The plugin stops a run that meets it.

    @property
    def fails(self) -> bool:
        # Or every config on such a release would fail, for a kind of model that few train.
        return not (self.repaired or self.needs_parallelism or self.needs_trait)


class _Meeting(NamedTuple):
    position: int  # of the completion
    driver: PossibleLoop
    run: Run


def find_defects(
    completions: Sequence[Completion], release: str, settings: Settings, drivers: Sequence[PossibleLoop]
) -> list[Defect]:
    """The surest come first, and among equals the worst."""
    runs = [_Meeting(index, it, it.drive(each.run)) for index, each in enumerate(completions) for it in drivers]
    conditions, defects = Conditions(completions), []
    ordinary = [each for each in runs if completions[each.position].plain_model]
    # Default settings tell which defects are met, since the plan does not ask that about a disabled patch.
    for patch in (each.patch for each in plan(release, None, Settings()) if each.affects):
        met = [each for each in runs if _meets(patch, each.run)]
        if met:
            defect = _describe(patch, met, completions, conditions, settings)
            defects.append(replace(defect, **_outlook(patch, ordinary, conditions, drivers)))
    return sorted(defects, key=_rank)


def _meets(patch: Patch, run: Run) -> bool:
    return patch.always_affects_run(run) if patch.spares_trainer and run.under_trainer else patch.needed(run)


def _describe(
    patch: Patch, met: Sequence[_Meeting], completions: Sequence[Completion], conditions: Conditions, settings: Settings
) -> Defect:
    positions = list(dict.fromkeys(each.position for each in met))
    first = [each.run for each in met if each.position == positions[0]]
    (decision,) = (each for each in plan(first[0].release, first[0], settings) if each.patch is patch)
    affects = [each for each in patch.affects if any(map(each.holds_for, first))]
    needs_trait = all(each.feature for each in affects)
    preconditions = [
        ", or ".join(dict.fromkeys(each.feature.value for each in affects if each.feature)) * needs_trait,
        f"the run uses {conditions_of(affects)}" * bool(patch.libraries),
        patch.precondition,
    ]
    cases = conditions.cases(positions)
    return Defect(
        name=patch.name,
        effect=patch.summary,
        certain=not cases,
        condition=in_words(cases),
        depends_on=tuple(dict.fromkeys(fact for case in cases for fact in case)),
        occasion=", and ".join(filter(None, preconditions)),
        needs_trait=needs_trait,
        needs_parallelism=bool(cases) and not any(completions[index].plain_model for index in positions),
        repaired=decision.state is PatchState.ACTIVE,
        remedy=_remedy(decision),
        harm=patch.harm.name.lower(),
        stops=decision.stops,
    )


def _outlook(
    patch: Patch, ordinary: Sequence[_Meeting], conditions: Conditions, drivers: Sequence[PossibleLoop]
) -> dict[str, Any]:
    struck = [each for each in ordinary if patch.always_affects_run(each.run)]
    if len(struck) in (0, len(ordinary)):
        return {"outlook": "will" if struck else "could"}
    positions, among = (list(dict.fromkeys(each.position for each in some)) for some in (struck, ordinary))
    condition = in_words(conditions.cases(positions, among))
    limits = [name_training_loops([each.driver for each in struck], drivers), condition and f"with {condition}"]
    return {"outlook": "depends", "strikes_when": ", and only ".join(filter(None, limits)) or "in some of its runs"}


def _rank(each: Defect) -> tuple[int, ...]:
    is_special = each.needs_parallelism or each.needs_trait
    outlook = ("will", "depends", "could").index(each.outlook)
    return outlook, is_special, -Harm[each.harm.upper()], not each.certain, each.repaired


def _remedy(decision: Decision) -> str:
    if decision.state is PatchState.ACTIVE:
        return ""
    if not decision.patch.repairs and decision.state is PatchState.DISABLED:
        return decision.patch.workaround
    if decision.state is PatchState.DISABLED:
        return f"DS_GRADFIX_DISABLE turns the patch off ({decision.reason})."
    return decision.reason.removeprefix(decision.patch.summary).strip()
