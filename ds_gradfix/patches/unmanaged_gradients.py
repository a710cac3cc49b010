"""Without managed accumulation, ZeRO-3 finishes the gradients only in the step, after the script has read them."""

from __future__ import annotations

from ..compat.hooks import points
from ..compat.hooks.calls import OfParameter, SetGradient
from ..compat.optimizers.zero3 import Zero3Adapter
from ..run_info import Family, Run
from ..utils import graph
from .patch import Affected, Patch


def use_running_sum(access: OfParameter | SetGradient, adapter: Zero3Adapter) -> object:
    if not adapter.step.backwards or adapter.step.under_way or graph.current_backward() >= 0:
        return access.proceed()
    access.acted(adapter.offloads)
    with adapter.without_offload():
        adapter.complete_gradients()
        if isinstance(access, SetGradient):
            adapter.count_as_written(access.param)
        return access.proceed()


def _is_unmanaged(run: Run) -> bool:
    return run.family is Family.ZERO3 and run.setting("managed_gradient_accumulation") is False


PATCH = Patch(
    name="unmanaged-gradients",
    summary="safe_get_full_grad gives the previous step's gradient, and safe_set_full_grad may have no effect.",
    affects=(
        Affected(
            (">=0.19.5",),
            "ZeRO-3 with managed_gradient_accumulation off",
            _is_unmanaged,
            [points.GET_GRADIENT.on(use_running_sum), points.SET_GRADIENT.on(use_running_sum)],
        ),
    ),
    precondition="the script reads or sets gradients, with offload or of a parameter that the step has not used",
)
