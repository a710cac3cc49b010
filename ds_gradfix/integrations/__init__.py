"""Hooks into other libraries. None of them imports its library."""

from . import accelerate, fairscale, lightning, openrlhf, plain_journal, training_loop, transformers
from .integration import Integration

__all__ = ["INTEGRATIONS", "INTEGRATION_NAMES", "Integration"]

INTEGRATIONS = (
    transformers.LOGS,
    transformers.CLIP_LIMIT,
    transformers.ENGINE,
    accelerate.CLIP_WARNING,
    fairscale.FSDP,
    training_loop.TRAINER,
    training_loop.ACCELERATOR,
    lightning.LOGS,
    lightning.STANDALONE_LOGS,
    lightning.LOOP,
    lightning.STANDALONE_LOOP,
    openrlhf.LOGS,
    plain_journal.JOURNAL,
    plain_journal.TRAINER_RESUME,
)
INTEGRATION_NAMES = tuple(each.name for each in INTEGRATIONS)
