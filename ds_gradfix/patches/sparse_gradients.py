"""Without ZeRO, DeepSpeed unscales and clips through `.data`, which leaves a sparse gradient as it is."""

from __future__ import annotations

from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call, Hook, Hooks
from ..compat.half import UnfusedAdapter
from ..compat.seams import Seam
from ..facts import Family, Run
from . import whole_norm
from .patch import EVERY_RELEASE, Patch


def if_any_is_sparse(hook: Hook) -> Hook:
    def choose(call: Call, optimizer: OptimizerAdapter) -> object:
        sparse = any(gradient.is_sparse for _, gradient in optimizer.pending_gradients())
        return hook(call, optimizer) if sparse else call.proceed()

    return choose


def unscale_and_clip(step: Call, optimizer: UnfusedAdapter) -> object:
    """Made anew from the model's gradient, so a build that does scale it is left right."""
    for piece in optimizer.master_slices:
        gradient = piece.param.grad
        if gradient is not None and gradient.is_sparse and piece.master.grad is not None:
            factor = optimizer.clip_factor(optimizer.norms()[0] or 0.0) / optimizer.step_scale
            piece.master.grad = gradient.to(piece.master.dtype) * factor
    return step.proceed()


def hooks_for(run: Run) -> Hooks:
    hooks = {seam: if_any_is_sparse(hook) for seam, hook in whole_norm.HOOKS.items()}
    return hooks if run.family is Family.PLAIN else {**hooks, Seam.INNER_STEP: unscale_and_clip}


PATCH = Patch(
    name="sparse-gradients",
    summary="A sparse gradient is not clipped, and in fp16 keeps its loss scale.",
    releases=EVERY_RELEASE,
    trigger="fp32 with clipping, or half precision with another optimizer than FusedAdam, without ZeRO",
    needed=lambda run: run.family is Family.UNFUSED or (run.family is Family.PLAIN and run.clipping),
    hooks=hooks_for,
    occasion="an embedding has sparse=True",
)
