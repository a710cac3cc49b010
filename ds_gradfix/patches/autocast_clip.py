"""With torch_autocast in fp16, ZeRO clips gradients that are still scaled. Its scaler also leaks into later engines."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..compat.hooks import Call, points
from ..compat.optimizers.zero import ZeroAdapter
from ..run_info import ZERO_FAMILIES, Harm, Role, Symptom
from ..utils.lazy import accelerator, torch
from .patch import Affected, Patch

if TYPE_CHECKING:
    from torch.amp import GradScaler


def tell_scaler(scaler: GradScaler, overflow: bool) -> None:
    """GradScaler learns of an overflow only by finding one, so it is shown a gradient of one element."""
    probe = torch.zeros(1, device=accelerator().current_device_name(), requires_grad=True)
    probe.grad = torch.full_like(probe, float("inf") if overflow else 0.0)
    scaler.unscale_(torch.optim.SGD([probe], lr=1))
    scaler.update()


def unscale_before_clipping(step: Call, adapter: ZeroAdapter) -> object:
    with adapter.grad_scaler_as_loss_scale():
        result = step.proceed()
    if adapter.grad_scaler_in_use and adapter.step.skip_reason in (None, "overflow"):
        tell_scaler(adapter.grad_scaler, adapter.step.skipped)
    step.changes_update(adapter.step.clip_limit)
    return result


def drop_leaked_scaler(build: Call, adapter: ZeroAdapter) -> object:
    result = build.proceed()
    if adapter.grad_scaler:
        adapter.drop_grad_scaler()
        build.acted()
    return result


PATCH = Patch(
    name="autocast-clip",
    summary="Gradients are clipped while they still carry torch_autocast's loss scale, so the update nearly vanishes.",
    affects=(
        Affected(
            (">=0.17.2",),
            "ZeRO with torch_autocast in fp16",
            lambda run: run.family in ZERO_FAMILIES and run.autocast == "fp16",
            [points.OPTIMIZER_STEP.on(unscale_before_clipping, only=ZeroAdapter)],
            name="own scaler",
        ),
        Affected(
            (">=0.17.2,<=0.20.2",),
            "a ZeRO engine that is built after one with torch_autocast in fp16",
            lambda run: run.family in ZERO_FAMILIES and run.autocast != "fp16",
            [points.OPTIMIZER_INIT.on(drop_leaked_scaler, only=ZeroAdapter)],
            name="leaked scaler",
        ),
    ),
    precondition="this engine, or an earlier one in the process, uses torch_autocast in fp16",
    wraps=(Role.DEFER_GROWTH,),
    requires=(Role.SKIP,),  # The rules that skip a step take over GradScaler's check.
    alters_resume="Adam's saved state is far too small. Warm up again, or load with load_optimizer_states=False.",
    enlarges_steps=True,
    symptoms=(Symptom.LOSS_SCALE, Symptom.SCALE, Symptom.NORM),
    harm=Harm.RUIN,
    always_affects=(
        Affected((">=0.17.2",), "fp16 with clipping", lambda run: run.autocast == "fp16" and run.clipping),
    ),
)
