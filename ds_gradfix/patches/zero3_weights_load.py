"""ZeRO-3 keeps the weights in the optimizer's files. A load that leaves the optimizer out gets none, or the latest."""

from __future__ import annotations

from ..compat import checkpoints, seams
from ..compat.adapter import OptimizerAdapter
from ..compat.calls import Load
from ..facts import Family, Harm, Job, Symptom
from .patch import Affected, Patch


def load_weights_asked_for(load: Load, adapter: OptimizerAdapter) -> object:
    whole = load.with_optimizer and not load.module_only
    if whole or checkpoints.is_universal(adapter.engine) or not checkpoints.consolidates_zero3():
        return load.proceed()
    if checkpoints.is_split_by_model(adapter.engine):
        return _load_own_part(load, adapter)
    if load.own_loader is None:  # that one expects what it has always been given
        load.with_optimizer = False
    load.acted(load.module_only or load.tag is not None)
    with checkpoints.consolidating(load.tag):
        return load.proceed()


def _load_own_part(load: Load, adapter: OptimizerAdapter) -> object:
    with checkpoints.zero_files_without_state(adapter.engine):
        result = load.proceed()
    folder = checkpoints.folder_of_load(load, result)
    if folder is not None and load.own_loader is None:
        load.acted(checkpoints.load_own_partitions(adapter.engine, folder, result))
    return result


PATCH = Patch(
    name="zero3-weights-load",
    summary="A load without the optimizer's state brings no weights, or those of the latest checkpoint.",
    affects=(
        Affected(
            (">=0.12.3,<=0.19.8",),
            "ZeRO-3",
            lambda run: run.family is Family.ZERO3,
            [seams.LOAD_CHECKPOINT.on(load_weights_asked_for)],
        ),
    ),
    occasion="the run loads with load_module_only=True, or an earlier tag with load_optimizer_states=False",
    does=(Job.LOAD_WEIGHTS,),
    symptoms=(Symptom.RESUME,),
    harm=Harm.RUIN,
)
