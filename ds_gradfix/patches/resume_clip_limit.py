"""load_checkpoint brings back the clip limit of the run that saved it, and reports the new one."""

from __future__ import annotations

from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call
from ..compat.seams import Seam
from ..facts import Family
from .patch import EVERY_RELEASE, Patch


def keep_configured_limit(load: Call, optimizer: OptimizerAdapter) -> object:
    limit = optimizer.clip_limit
    result = load.proceed()
    if optimizer.clip_limit != limit:
        optimizer.set_clip_limit(limit)
        load.acted()
    return result


PATCH = Patch(
    name="resume-clip-limit",
    summary="After a resume, the checkpoint's clip limit is applied instead of the config's.",
    releases=EVERY_RELEASE,
    trigger="ZeRO-1/2, and fp16 or bf16 without ZeRO",
    needed=lambda run: run.family not in (Family.PLAIN, Family.ZERO3),
    hooks={Seam.LOAD_CHECKPOINT: keep_configured_limit},
    occasion="the run resumes with another gradient_clipping",
)
