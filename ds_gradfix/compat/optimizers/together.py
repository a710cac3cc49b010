"""Finds out in which calls all ranks are together. Only there may the plugin add a collective."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...utils import rendezvous
from .. import parallel
from ..checkpoints import save_load
from ..hooks import Call, Hooks, points
from ..hooks.calls import Load

if TYPE_CHECKING:
    from .step_owner import StepOwner


def _note_reduction(allreduce: Call, adapter: StepOwner) -> object:
    adapter.has_reduced = True
    return allreduce.proceed()


def _save_together(save: Call, adapter: StepOwner) -> object:
    adapter.ranks_are_together = True  # DeepSpeed has barriers in it.
    return save.proceed()


def _see_who_else_loads(load: Load, adapter: StepOwner) -> object:
    """One rank may load alone, the ranks may take turns, and each may load another checkpoint or fail."""
    engine, adapter.ranks_are_together = adapter.engine, False
    request = f"{load.folder} {load.tag} {load.with_optimizer} {load.module_only} {load.own_loader is None}"
    with rendezvous.join_round(parallel.rank_count(engine), request) as all_have:
        result = load.proceed()
        folder = save_load.folder_of_load(load, result)
        # A load of nothing waits too, or a slower rank's would meet the next load of this one.
        are_alike = all_have(f"{folder} {engine.steps_taken} {request}")
    if are_alike and folder is not None:
        adapter.ranks_are_together, adapter.shared_steps = True, engine.steps_taken
    return result


def _reset_afterwards(call: Call, adapter: StepOwner) -> object:
    try:
        return call.proceed()
    finally:
        adapter.ranks_are_together = False


OUTSIDE_CALLBACKS: Hooks = [point.on(_reset_afterwards) for point in (points.SAVE_CHECKPOINT, points.LOAD_CHECKPOINT)]


def hooks_outside_patches(adapter: StepOwner) -> Hooks:
    """A partitioned family's step has collectives of its own, whatever the script has switched off."""
    hooks = [points.SAVE_CHECKPOINT.on(_save_together), points.LOAD_CHECKPOINT.on(_see_who_else_loads)]
    return hooks if adapter.partitioned else [*hooks, points.ALLREDUCE.on(_note_reduction)]
