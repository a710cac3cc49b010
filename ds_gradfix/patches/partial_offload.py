"""With an offload ratio under 1, a second optimizer steps the part on the GPU. No scheduler or checkpoint sees it."""

from ..compat.checkpoints import save_load
from ..compat.hooks import Call, points
from ..compat.hooks.calls import Load
from ..compat.optimizers.zero3 import Zero3Adapter
from ..run_info import Family, Run, Symptom
from ..utils.lazy import torch
from .patch import Affected, Patch

_SETTINGS = ("lr", "betas", "eps", "weight_decay")


def copy_settings(step: Call, adapter: Zero3Adapter) -> object:
    for group, own in zip(adapter.inner.param_groups, adapter.backup.param_groups if adapter.backup else ()):
        if any(own[key] != group[key] for key in _SETTINGS):
            own.update({key: group[key] for key in _SETTINGS})
            step.acted()
    return step.proceed()


def save_state(save: Call, adapter: Zero3Adapter) -> object:
    if adapter.backup is None:
        return save.proceed()
    with save_load.state_lent(adapter.backup, adapter.inner, adapter.masters_of_backup()):
        return save.proceed()


def load_state(load: Load, adapter: Zero3Adapter) -> object:
    result = load.proceed()
    if adapter.backup is None:
        return result
    for group in adapter.backup.param_groups:
        group["params"] = []  # The load leaves the master weights in the groups that it has replaced.
    for master in adapter.masters_of_backup():
        if state := adapter.inner.state.pop(master, None):
            adapter.backup.state[master] = {**state, "step": torch.tensor(float(state["step"]), device="cpu")}
            load.acted()
    return result


def _offloads_a_part(run: Run) -> bool:
    ratio = run.setting("zero_optimization.offload_optimizer.ratio", 1)
    return run.family is Family.ZERO3 and run.offload and isinstance(ratio, (int, float)) and ratio < 1


PATCH = Patch(
    name="partial-offload",
    summary="The part that stays on the GPU keeps its first learning rate, and a resume loses its Adam state.",
    affects=(
        Affected(
            (">=0.12.3,<=0.19.9",),
            "ZeRO-3 with an offload ratio under 1",
            _offloads_a_part,
            [
                points.OPTIMIZER_STEP.on(copy_settings, only=Zero3Adapter),
                points.SAVE_CHECKPOINT.on(save_state, only=Zero3Adapter),
                points.LOAD_CHECKPOINT.on(load_state, only=Zero3Adapter),
            ],
        ),
    ),
    alters_resume="The part on the GPU now follows the schedule, and its Adam state starts afresh.",
    symptoms=(Symptom.UPDATE, Symptom.RESUME),
)
