"""With torch_autocast in fp16, ZeRO clips gradients that are still scaled. Its scaler also leaks into later engines."""

from __future__ import annotations

from typing import Any

from ..compat.call import Call, Hooks
from ..compat.lazy import accelerator, torch
from ..compat.seams import Seam
from ..compat.zero import ZeroAdapter
from ..facts import ZERO_FAMILIES, Run
from .patch import Patch


def tell_scaler(scaler: Any, overflow: bool) -> None:
    """GradScaler learns of an overflow only by finding one, so it is shown a gradient of one element."""
    probe = torch.zeros(1, device=accelerator().current_device_name(), requires_grad=True)
    probe.grad = torch.full_like(probe, float("inf") if overflow else 0.0)
    scaler.unscale_(torch.optim.SGD([probe], lr=1))
    scaler.update()


def unscale_before_clipping(step: Call, optimizer: ZeroAdapter) -> object:
    with optimizer.grad_scaler_as_loss_scale():
        result = step.proceed()
    if optimizer.grad_scaler_in_use:
        tell_scaler(optimizer.grad_scaler, optimizer.skipped)
    step.acted()
    return result


def drop_leaked_scaler(build: Call, optimizer: ZeroAdapter) -> object:
    result = build.proceed()
    if optimizer.grad_scaler:
        optimizer.drop_grad_scaler()
        build.acted()
    return result


def hooks_for(run: Run) -> Hooks:
    if run.autocast == "fp16":
        return {Seam.OPTIMIZER_STEP: unscale_before_clipping}
    return {Seam.OPTIMIZER_INIT: drop_leaked_scaler}


PATCH = Patch(
    name="autocast-clip",
    summary="Gradients are clipped while they still carry torch_autocast's loss scale, and all but vanish.",
    releases=(">=0.17.2",),
    trigger="ZeRO with torch_autocast in fp16, and up to 0.20.2 any later ZeRO engine in that process",
    needed=lambda run: run.family in ZERO_FAMILIES and (run.autocast == "fp16" or run.on("<=0.20.2")),
    hooks=hooks_for,
    occasion="this engine, or an earlier one in the process, uses torch_autocast in fp16",
    requires=("nonfinite-skip",),  # it takes over GradScaler's check
)
