"""Hooks into other libraries. None of them imports its library."""

from . import accelerate, accelerate_norm, driving, fairscale, lightning, openrlhf, plain_journal, transformers, yaml
from .integration import Integration

__all__ = ["INTEGRATIONS", "INTEGRATION_NAMES", "Integration"]

INTEGRATIONS = (
    transformers.LOGS,
    transformers.CLIP_LIMIT,
    accelerate.CLIP_WARNING,
    fairscale.FSDP,
    yaml.NORM,
    driving.TRAINER,
    driving.ACCELERATOR,
    lightning.LOGS,
    lightning.STANDALONE_LOGS,
    openrlhf.LOGS,
    plain_journal.JOURNAL,
    accelerate_norm.NORM,
)
INTEGRATION_NAMES = tuple(each.name for each in INTEGRATIONS)
