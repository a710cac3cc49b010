"""Whatever the user hands over -> one plain DeepSpeed config."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..compat.config_keys import known_keys
from . import accelerate
from .json_text import parse_json
from .limits import ConfigError, clipped, inert, quoted
from .sources import Source, open_file, open_source, text_of
from .values import Config, normalise, validate

_STARTS_AS_JSON = re.compile(r"(?:[ \t]*(?:#[^\n]*)?\n)*\s?[ \t]*(?:[{\[]|//|/\*)")
# Trainers' own YAML recipes share keys such as bf16 and optimizer with DeepSpeed, but none of these.
_TELLING_KEYS = ("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")


@dataclass(frozen=True)
class LoadedConfig:
    name: str
    config: Config  # numeric strings are numbers, and "auto" is kept
    notes: tuple[str, ...]  # where DeepSpeed's or Hugging Face's own loader would stumble over the form
    accelerate_keys: tuple[str, ...] = ()  # those under deepspeed_config, in an accelerate config


def read_config(source: str) -> LoadedConfig:
    """`source` is a path, "-" for standard input, JSON or base64. Raises ConfigError if it is unusable."""
    opened, notes = open_source(source), list[str]()
    accelerate_keys: tuple[str, ...] = ()
    with _errors_naming(opened):
        config = _read_tree(opened, notes)
        if accelerate.is_launch_config(config):
            accelerate_keys = tuple(accelerate.section_of(config))
            config = accelerate.build_config(config, _read_named_file(config, opened, notes), notes)
        _require_deepspeed_config(config)
    return LoadedConfig(inert(opened.name), config, tuple(map(inert, notes)), accelerate_keys)


@contextmanager
def _errors_naming(source: Source) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source.name}: {error}") from None


def _read_named_file(launch: Config, launch_source: Source, notes: list[str]) -> Config | None:
    path = accelerate.named_file(launch, launch_source.path, notes)
    if path is None:
        return None
    source, own_notes = open_file(path), list[str]()
    with _errors_naming(source):
        config = _read_tree(source, own_notes)
        if accelerate.is_launch_config(config):
            raise ConfigError("this is an accelerate config, but deepspeed_config_file must name DeepSpeed's JSON.")
        _require_deepspeed_config(config)
    notes.extend(f"{path.name}: {note}" for note in own_notes)
    return config


def _read_tree(source: Source, notes: list[str]) -> Config:
    text = text_of(source, notes)
    if not text.strip():
        raise ConfigError("it is empty.")
    suffix = source.path.suffix.lower() if source.path else ""
    is_json = suffix in (".json", ".hjson") or (suffix not in (".yaml", ".yml") and _STARTS_AS_JSON.match(text))
    if is_json:
        tree = parse_json(text, notes)
    else:
        from .yaml_text import parse_yaml  # importing PyYAML costs more than the rest of a check

        tree = parse_yaml(text)
    if not isinstance(tree, dict):
        found = "a list" if isinstance(tree, list) else "no keys"
        raise ConfigError(f"line 1: it holds {found}, but a config is keys with values, in JSON or YAML.")
    if accelerate.is_launch_config(tree):
        return normalise(tree, [])  # these values reach DeepSpeed through variables, so quotes do no harm
    config = normalise(tree, notes)
    if not any(key in config for key in _TELLING_KEYS):
        if isinstance(config.get("deepspeed"), str):
            raise ConfigError(
                f"this is a trainer's recipe. Check the file that it names: {clipped(config['deepspeed'])}"
            )
        if not is_json:
            raise ConfigError(f"this YAML has neither accelerate's {accelerate.SECTION} nor zero_optimization.")
    if not is_json:
        notes.append("DeepSpeed's own keys in YAML: neither DeepSpeed nor Hugging Face loads that. Pass it as a dict.")
    return config


def _require_deepspeed_config(config: Config) -> None:
    if not any(key in known_keys("") for key in config):
        first = f" The first is {quoted(next(iter(config)))}." if config else ""
        raise ConfigError(f"not a DeepSpeed config: it has none of DeepSpeed's top-level keys.{first}")
    validate(config)
