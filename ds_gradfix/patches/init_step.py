"""initialize() takes a dummy optimizer step, which decays the weights and puts Adam's count one ahead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call
from ..compat.seams import Seam
from ..compat.shadow import shadowed
from ..facts import HALF_FAMILIES, ONEBIT_OPTIMIZERS, Family, Run
from .patch import EVERY_RELEASE, Patch


def allocate_only(inner: Any, step: Callable[[], object]) -> None:
    """Lets the step create its state, then leaves no other trace of it."""
    saved = [{key: group[key] for key in ("lr", "weight_decay") if key in group} for group in inner.param_groups]
    for group, values in zip(inner.param_groups, saved):
        group.update(dict.fromkeys(values, 0.0))
    try:
        step()
    finally:
        for group, values in zip(inner.param_groups, saved):
            group.update(values)
    for counters in (*inner.state.values(), *inner.param_groups):
        if "step" in counters:
            counters["step"] *= 0


def neutralise_dummy_step(initialize: Call, optimizer: OptimizerAdapter) -> object:
    inner, real_step = optimizer.inner, optimizer.inner.step

    def dummy_step() -> None:
        initialize.acted()
        # The partitioned wrappers link to the state straight away. The others can wait for the first real step.
        if optimizer.partitioned:
            allocate_only(inner, real_step)

    with shadowed(inner, step=dummy_step):
        return initialize.proceed()


def needed(run: Run) -> bool:
    if run.optimizer in ONEBIT_OPTIMIZERS:
        return False  # their first step only sets up communication, and they need it
    return run.family in HALF_FAMILIES or (run.family is not Family.PLAIN and run.on("<=0.13.1"))


PATCH = Patch(
    name="init-step",
    summary="A dummy step in initialize() decays the weights and puts the optimizer's step count one ahead.",
    releases=EVERY_RELEASE,
    trigger="fp16 or bf16 without ZeRO, and up to 0.13.1 ZeRO too",
    needed=needed,
    hooks={Seam.INIT_STATES: neutralise_dummy_step},
    occasion="the optimizer has weight decay or counts its steps, as Adam does",
)
