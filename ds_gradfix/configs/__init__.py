"""Reads DeepSpeed configs as people keep them, and judges them without importing torch."""

from .errors import ConfigError
from .reader import LoadedConfig, read_config

__all__ = ["ConfigError", "LoadedConfig", "read_config"]
