"""A universal checkpoint's buffers are not loaded, and under ZeRO-3 every group gets the first one's settings."""

from __future__ import annotations

from pathlib import Path

from ..compat import checkpoints, seams
from ..compat.adapter import OptimizerAdapter
from ..compat.calls import Load
from ..compat.lazy import torch
from ..facts import Family, Run, Symptom
from .patch import Affected, Patch


def load_buffers(load: Load, adapter: OptimizerAdapter) -> object:
    result = load.proceed()
    buffers = dict(adapter.engine.model.named_buffers())
    if buffers and load.found_checkpoint(result):
        for name, saved in checkpoints.saved_buffers(result[0]).items():
            if name in buffers and buffers[name].shape == saved.shape:
                with torch.no_grad():
                    buffers[name].copy_(saved)
                load.acted()
    return result


def load_groups(load: Load, adapter: OptimizerAdapter) -> object:
    result = load.proceed()
    for state in adapter.inner.state.values():
        if torch.is_tensor(state.get("step")):  # all sub-groups get the same tensor, and each would add to it
            state["step"] = state["step"].clone()
    groups = adapter.inner.param_groups
    if len(groups) > 1 and load.found_checkpoint(result):
        saved = checkpoints.saved_groups(Path(result[0]).parent)
        # Only where the load has just given them all the first one's rate.
        if len(saved) == len(groups) and all(group["lr"] == saved[0]["lr"] for group in groups):
            for group, settings in zip(groups, saved):
                group.update(settings)
            load.acted()
    return result


def _is_universal(run: Run) -> bool:
    return run.setting("checkpoint.load_universal") is True and run.stage > 0


PATCH = Patch(
    name="universal-resume",
    summary="Buffers go back to their initial values, and under ZeRO-3 all groups get the first one's rate and decay.",
    affects=(
        Affected(
            (">=0.12.3,<=0.19.9",),
            "a universal checkpoint of a model with buffers",
            _is_universal,
            [seams.LOAD_CHECKPOINT.on(load_buffers)],
            name="buffers",
        ),
        Affected(
            (">=0.18.0,<=0.20.3",),
            "a universal checkpoint under ZeRO-3",
            lambda run: _is_universal(run) and run.family is Family.ZERO3,
            [seams.LOAD_CHECKPOINT.on(load_groups)],
            name="groups",
        ),
    ),
    occasion="the model has buffers, or the optimizer has several groups",
    symptoms=(Symptom.RESUME, Symptom.UPDATE),
)
