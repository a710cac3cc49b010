"""load_checkpoint brings back the clip limit of the run that saved it, and reports the new one."""

from ..compat.checkpoints import save_load
from ..compat.hooks import points
from ..compat.hooks.calls import Load, Save
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Family, Symptom
from .patch import EVERY_RELEASE, Affected, Patch


def note_configured_limit(save: Save, adapter: OptimizerAdapter) -> object:
    with save_load.noting_configured_clipping(adapter.engine):
        return save.proceed()


def keep_configured_limit(load: Load, adapter: OptimizerAdapter) -> object:
    """If the config is unchanged, a different saved limit was set by the script in mid-run, and it stays."""
    limit = adapter.clip_limit
    result = load.proceed()
    if adapter.clip_limit != limit and save_load.config_changes_clipping(adapter.engine, result):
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
            [points.SAVE_CHECKPOINT.on(note_configured_limit), points.LOAD_CHECKPOINT.on(keep_configured_limit)],
        ),
    ),
    precondition="the run resumes with another gradient_clipping",
    symptoms=(Symptom.CLIP_LIMIT,),
)
