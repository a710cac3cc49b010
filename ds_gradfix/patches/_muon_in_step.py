"""All of Muon's patches share this repair, which moves the orthogonalising from the reduction into the inner step."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..compat.hooks import Call, points
from ..compat.optimizers import muon
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import MUON, Role, Run, Symptom
from .patch import Affected, Patch


@dataclass
class _Shared:
    """All Muon patches of one engine share this, so that each gradient is orthogonalised only once."""

    orthogonaliser: muon.Orthogonaliser = field(default_factory=muon.Orthogonaliser)
    under_way: bool = False


_shared: weakref.WeakKeyDictionary[OptimizerAdapter, _Shared] = weakref.WeakKeyDictionary()


def skip_deepspeeds_update(update: Call, adapter: OptimizerAdapter) -> object:
    return None


def cut_plain_gradient(cut: Call, adapter: OptimizerAdapter) -> object:
    with muon.flags_lowered(adapter):
        return cut.proceed()


def orthogonalise(step: Call, adapter: OptimizerAdapter) -> object:
    if muon.orthogonalises_by_itself(adapter):
        return step.proceed()
    return step.proceed_within(_gradients_replaced(adapter))  # It is innermost, so the audit sees the gradient.


@contextmanager
def _gradients_replaced(adapter: OptimizerAdapter) -> Iterator[None]:
    shared = _shared.setdefault(adapter, _Shared())
    if shared.under_way:
        yield
        return
    shared.under_way = True
    try:
        shared.orthogonaliser.replace_gradients(adapter)
        yield
    finally:
        shared.under_way = False


def count_applied(step: Call, adapter: OptimizerAdapter) -> object:
    step.changes_update()
    return step.proceed()


def count_skipped(step: Call, adapter: OptimizerAdapter) -> object:
    result = step.proceed()
    step.acted(adapter.step.skipped)
    return result


_HOOKS = [
    points.CUT_PARTITION.on(cut_plain_gradient),
    points.MUON_UPDATE.on(skip_deepspeeds_update),
    points.INNER_STEP.on(orthogonalise),
]


def affecting(
    releases: str, condition: str, when: Callable[[Run], bool], name: str = "", only_skips: bool = False
) -> Affected:
    hooks = [*_HOOKS, points.MODEL_STEP.on(count_skipped if only_skips else count_applied)]
    return Affected((releases,), condition, lambda run: run.optimizer == MUON and when(run), hooks, name)


def muon_patch(name: str, summary: str, *affects: Affected, precondition: str = "", alters_resume: str = "") -> Patch:
    return Patch(
        name,
        summary,
        affects,
        precondition,
        harmless=False,  # A release that orthogonalises in a new place would do so a second time.
        provides=(Role.ORTHOGONALISE,),
        requires=(Role.ORTHOGONALISE,),  # It is one repair, so disabling one of its patches disables all.
        wraps=(Role.PRESERVE_FROZEN,),  # The frozen slices are then preserved around the orthogonalising too.
        symptoms=(Symptom.MUON_SIZE,),
        alters_resume=alters_resume,
        enlarges_steps=bool(alters_resume),
    )
