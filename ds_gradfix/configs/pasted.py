"""Gives a clear error for the things that people paste in place of a config."""

from __future__ import annotations

import re

from ..compat.config_keys import known_keys
from .errors import ConfigError, listed
from .values import Config

_ENVIRONMENT = re.compile(r"^- `(Accelerate|transformers)` version:", re.MULTILINE)
_BARE_MEMBER = re.compile(r'\s*"\w+"\s*:')
_SECTIONS = ("zero_optimization", "fp16", "bf16")


def refuse_environment_report(text: str) -> None:
    if found := _ENVIRONMENT.search(text):
        raise ConfigError(
            f"this is the output of `{found[1].lower()} env`, and not a config. Give the file that it describes, such "
            "as accelerate's default_config.yaml, and the versions with --transformers and --accelerate."
        )


def refuse_bare_members(text: str) -> None:
    """Call this only for a text that could not be read as a config."""
    if _BARE_MEMBER.match(text):
        raise ConfigError(
            "line 1: this is a fragment of a JSON config, without the outer { and }. Give the whole file."
        )


def refuse_lone_section(config: Config) -> None:
    """Call this only for a mapping with none of DeepSpeed's top-level keys."""
    for section in _SECTIONS:
        if keys := [key for key in config if key in known_keys(section)]:
            raise ConfigError(
                f"this is a fragment, not a DeepSpeed config: it has keys of a section such as {section} "
                f"({listed(keys)}). Give the whole file."
            )
