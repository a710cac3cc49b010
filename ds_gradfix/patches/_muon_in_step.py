"""The one repair behind all of Muon's patches: the orthogonalising moves from the reduction into the inner step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..compat.hooks import points
from ..compat.hooks.call import Call
from ..compat.optimizers import muon
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import MUON, Role, Run, Symptom
from .patch import Affected, Patch


@dataclass
class _Shared:
    """By all the patches of one engine, since the work must be done once."""

    orthogonaliser: muon.Orthogonaliser = field(default_factory=muon.Orthogonaliser)
    under_way: bool = False


_shared: weakref.WeakKeyDictionary[OptimizerAdapter, _Shared] = weakref.WeakKeyDictionary()


def leave_out(update: Call, adapter: OptimizerAdapter) -> object:
    return None


def cut_plain_gradient(cut: Call, adapter: OptimizerAdapter) -> object:
    with muon.flags_lowered(adapter):
        return cut.proceed()


def orthogonalise(step: Call, adapter: OptimizerAdapter) -> object:
    if muon.orthogonalises_by_itself(adapter):
        return step.proceed()
    return step.proceed_within(_updates_for_gradients(adapter))  # innermost, so that the audit sees the gradient


@contextmanager
def _updates_for_gradients(adapter: OptimizerAdapter) -> Iterator[None]:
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
    result = step.proceed()
    step.acted(not adapter.step.skipped)
    return result


def count_skipped(step: Call, adapter: OptimizerAdapter) -> object:
    result = step.proceed()
    step.acted(adapter.step.skipped)
    return result


_HOOKS = [
    points.CUT_PARTITION.on(cut_plain_gradient),
    points.MUON_UPDATE.on(leave_out),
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
        harmless=False,  # a release that orthogonalises in a new place would do so a second time
        provides=(Role.ORTHOGONALISE,),
        requires=(Role.ORTHOGONALISE,),  # it is one repair, so disabling one of them disables all
        wraps=(Role.HOLD_FROZEN,),  # whose holding then stands around the orthogonalising
        symptoms=(Symptom.MUON_SIZE,),
        alters_resume=alters_resume,
    )
