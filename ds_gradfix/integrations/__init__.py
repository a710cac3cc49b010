"""Hooks into other libraries. None of them imports its library."""

from . import accelerate, fairscale, transformers, yaml
from .integration import Integration

__all__ = ["INTEGRATIONS", "INTEGRATION_NAMES", "Integration"]

INTEGRATIONS = (transformers.LOGS, transformers.CLIP_LIMIT, accelerate.CLIP_WARNING, fairscale.FSDP, yaml.NORM)
INTEGRATION_NAMES = tuple(each.name for each in INTEGRATIONS)
