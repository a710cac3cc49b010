"""ZeRO-3 keeps the weights in the optimizer's files. A load that leaves the optimizer out gets none, or the latest."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..compat.checkpoints import save_load, zero3_shards
from ..compat.hooks import points
from ..compat.hooks.calls import Load
from ..compat.optimizers.adapter import OptimizerAdapter
from ..errors import GradfixError
from ..run_info import Family, Harm, Role, Symptom
from .patch import Affected, Patch


def load_weights_asked_for(load: Load, adapter: OptimizerAdapter) -> object:
    if save_load.is_universal(adapter.engine) or not save_load.consolidates_zero3(adapter.engine):
        return load.proceed()
    if not load.with_optimizer:
        with save_load.consolidating(load.tag):
            result = load.proceed()
        load.acted(load.tag is not None and load.found_checkpoint(result))
        return result
    if not load.module_only or load.own_loader is not None:  # A custom loader expects what stock gives it.
        return load.proceed()

    def load_own_parts(model_file: Path, record: Mapping[str, Any]) -> None:
        missing = zero3_shards.load_own_parts(adapter, model_file, record)
        load.acted(not missing)
        if missing:  # Each rank decides for itself, since the others may see other files.
            cause = (
                f"No weight was loaded from {model_file.parent}: this rank cannot read its part of {missing[0]} there. "
                "ZeRO-3 keeps it in the *_optim_states.pt files, which must be there. NVMe offload is not supported."
            )
            raise GradfixError(adapter.engine.signed(load.settings.word_stop(PATCH.name, cause)))

    with zero3_shards.after_model_file(adapter.engine, load_own_parts):
        return load.proceed()


PATCH = Patch(
    name="zero3-weights-load",
    summary="A load without the optimizer state brings no weights, or those of the latest checkpoint.",
    affects=(
        Affected(
            (">=0.12.3,<=0.19.8",),
            "ZeRO-3",
            lambda run: run.family is Family.ZERO3,
            [points.LOAD_CHECKPOINT.on(load_weights_asked_for)],
        ),
    ),
    precondition="the run loads with load_module_only=True, or an earlier tag with load_optimizer_states=False",
    provides=(Role.LOAD_WEIGHTS,),
    symptoms=(Symptom.RESUME,),
    harm=Harm.RUIN,
)
