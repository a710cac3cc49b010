"""load_checkpoint brings back the clip limit of the run that saved it, and reports the new one."""

from __future__ import annotations

from ..compat import seams
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call
from ..facts import Family, Symptom
from .patch import EVERY_RELEASE, Affected, Patch


def keep_configured_limit(load: Call, adapter: OptimizerAdapter) -> object:
    limit = adapter.clip_limit
    result = load.proceed()
    if adapter.clip_limit != limit:
        adapter.set_clip_limit(limit)
        load.acted()
    return result


PATCH = Patch(
    name="resume-clip-limit",
    summary="After a resume, the checkpoint's clip limit is applied instead of the config's.",
    affects=(
        Affected(
            EVERY_RELEASE,
            "ZeRO-1/2, and fp16 or bf16 without ZeRO",
            lambda run: run.family not in (Family.PLAIN, Family.ZERO3),
            [seams.LOAD_CHECKPOINT.on(keep_configured_limit)],
        ),
    ),
    occasion="the run resumes with another gradient_clipping",
    symptoms=(Symptom.CLIP_LIMIT,),
)
