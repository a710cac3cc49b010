"""ZeRO-3 finishes the gradients only in a step's last backward, or without managed accumulation in the step itself.

Until then, the script's accessors reach what the previous step has left. We point them at the running sum.
"""

from __future__ import annotations

from ..compat.hooks import points
from ..compat.hooks.calls import OfParameter, SetGradient
from ..compat.optimizers.zero3 import Zero3Adapter
from ..run_info import Family, Role
from ..utils import graph
from .patch import Affected, Patch


def use_running_sum(access: OfParameter | SetGradient, adapter: Zero3Adapter) -> object:
    if not adapter.step.backwards or adapter.step.under_way or adapter.has_offloaded or graph.current_backward() >= 0:
        return access.proceed()
    access.changes_update(adapter.offloads and isinstance(access, SetGradient))
    with adapter.without_offload():
        adapter.complete_gradients()
        adapter.count_as_written(access.param)
        return access.proceed()


PATCH = Patch(
    name="early-gradient-edit",
    summary="Before a step's last backward, the script reads an old gradient, and one that it sets is overwritten.",
    affects=(
        Affected(
            (">=0.15.3",),
            "ZeRO-3",
            lambda run: run.family is Family.ZERO3,
            [points.GET_GRADIENT.on(use_running_sum), points.SET_GRADIENT.on(use_running_sum)],
        ),
    ),
    precondition="the script calls safe_set_full_grad or safe_set_local_grad before the gradients are final",
    wraps=(Role.CLEAR_STALE,),
)
