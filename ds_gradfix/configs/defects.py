"""Finds the defects of a config, by trying each patch's conditions on every possible run under every possible loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..patches import CRASHES
from ..patches.patch import Patch, in_words
from ..plan import Decision, PatchState, plan
from ..run_info import Harm, Run
from ..settings import Settings
from .conditions import Conditions, describe_cases
from .possible_runs import PossibleRun
from .training_loops import PossibleLoop, describe_loops


@dataclass(frozen=True)
class Defect:
    """One patch's defect, as it bears on a config. The fields are keys of `check --json`.

    `certain` and `condition` tell which runs contain the faulty code. `outlook` and `strikes_when` tell which ordinary
    runs it harms: those with nothing special in their model, script or data.
    """

    name: str
    effect: str
    certain: bool  # Every possible run contains it.
    condition: str  # If not, these do.
    depends_on: tuple[str, ...]  # The condition names these facts.
    occasion: str  # This must also happen in the run.
    needs_parallelism: bool  # It takes MoE, or a kind of parallelism, that the config does not show.
    repaired: bool
    remedy: str  # This is what to do if it is not repaired.
    needs_trait: bool  # It takes a runtime feature, which no config shows. `occasion` says which.
    harm: str  # "ruin", "crash", "wrong", "slight" or "report"
    outlook: str  # It harms all ordinary runs ("will"), some ("depends") or none ("could").
    strikes_when: str  # If only some, it harms these.
    stops: bool  # The plugin stops a run that meets it.

    @property
    def fails(self) -> bool:
        # Special models do not count, or every config on such a release would fail for a model that few train.
        return not (self.repaired or self.needs_parallelism or self.needs_trait or self.is_rare_crash)

    @property
    def is_rare_crash(self) -> bool:
        """It needs a special event, and unlike a wrong update it would not go unnoticed."""
        return self.harm == "crash" and self.outlook == "could"


class _RunInLoop(NamedTuple):
    position: int  # in the list of possible runs
    loop: PossibleLoop
    run: Run


def find_defects(
    runs: Sequence[PossibleRun], loops: Sequence[PossibleLoop], release: str, settings: Settings
) -> list[Defect]:
    """Return the surest defects first, and among equals the worst."""
    every = [_RunInLoop(index, loop, loop.around(each.run)) for index, each in enumerate(runs) for loop in loops]
    ordinary = [each for each in every if runs[each.position].plain_model]
    conditions, defects = Conditions(runs), []
    # The plan does not ask whether a disabled patch is needed, so this one is made with the default settings.
    planned = [each.patch for each in plan(release, None, Settings()) if each.affects]
    for patch in (*planned, *(each.patch for each in CRASHES if each.patch.affects[0].covers(release))):
        affected = [each for each in every if _has_defect(patch, each.run)]
        if not affected:
            continue
        positions = _positions(affected)
        examples = [each.run for each in affected if each.position == positions[0]]
        unplanned = Decision(patch, PatchState.UNSUPPORTED, patch.workaround)
        decision = next((each for each in plan(release, examples[0], settings) if each.patch is patch), unplanned)
        cases = conditions.cases(positions)
        precondition, needs_feature = _precondition(patch, examples)
        outlook, harmed_runs = _outlook(patch, ordinary, conditions, loops)
        defect = Defect(
            name=patch.name,
            effect=patch.summary,
            certain=not cases,
            condition=describe_cases(cases),
            depends_on=tuple(dict.fromkeys(fact for case in cases for fact in case)),
            occasion=precondition,
            needs_parallelism=bool(cases) and not any(runs[index].plain_model for index in positions),
            repaired=decision.state is PatchState.ACTIVE and not patch.only_explains,
            remedy=_remedy(decision),
            needs_trait=needs_feature,
            harm=patch.harm.name.lower(),
            outlook=outlook,
            strikes_when=harmed_runs,
            stops=decision.stops or (decision.state is PatchState.ACTIVE and patch.only_explains),
        )
        defects.append(defect)
    return sorted(defects, key=_sort_key)


def _positions(some: Sequence[_RunInLoop]) -> list[int]:
    return list(dict.fromkeys(each.position for each in some))


def _has_defect(patch: Patch, run: Run) -> bool:
    return patch.always_affects_run(run) if patch.spares_trainer and run.under_trainer else patch.needed(run)


def _precondition(patch: Patch, runs: Sequence[Run]) -> tuple[str, bool]:
    """Say what must also be true for the defect to harm these runs, and whether that includes a runtime feature."""
    affects = [each for each in patch.affects if any(map(each.holds_for, runs))]
    needs_feature = all(each.feature for each in affects)
    parts = []
    if needs_feature:
        parts.append(", or ".join(dict.fromkeys(each.feature.value for each in affects if each.feature)))
    if patch.libraries:
        parts.append(f"the run uses {in_words(affects)}")
    return ", and ".join(filter(None, [*parts, patch.precondition])), needs_feature


def _outlook(
    patch: Patch, ordinary: Sequence[_RunInLoop], conditions: Conditions, loops: Sequence[PossibleLoop]
) -> tuple[str, str]:
    harmed = [each for each in ordinary if patch.always_affects_run(each.run)]
    if not harmed:
        runs = [each.run for each in ordinary if patch.needed(each.run)]
        often = [each for each in patch.often_affects if any(map(each.holds_for, runs))]
        return ("depends", f"if {in_words(often)}") if often else ("could", "")
    if len(harmed) == len(ordinary):
        return "will", ""
    condition = describe_cases(conditions.cases(_positions(harmed), among=_positions(ordinary)))
    limits = [describe_loops([each.loop for each in harmed], loops), condition and f"with {condition}"]
    return "depends", ", and only ".join(filter(None, limits)) or "in some of its runs"


def _sort_key(each: Defect) -> tuple[int, ...]:
    is_special = each.needs_parallelism or each.needs_trait
    outlook = ("will", "depends", "could").index(each.outlook)
    return outlook, is_special, -Harm[each.harm.upper()], not each.certain, each.repaired


def _remedy(decision: Decision) -> str:
    if not decision.patch.repairs and decision.state is PatchState.DISABLED:
        return decision.patch.workaround
    if decision.state is PatchState.DISABLED:
        return f"DS_GRADFIX_DISABLE turns the patch off ({decision.reason})."
    return decision.reason.removeprefix(decision.patch.summary).strip()
