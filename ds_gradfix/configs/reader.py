"""Turns any input that `check` accepts into one plain DeepSpeed config."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..compat.config_keys import known_keys
from ..run_info import Recipe
from ..terminal import inert
from . import accelerate, recipe
from .checkpoint import PastRun, is_checkpoint, read_checkpoint
from .errors import ConfigError, listed, quoted
from .json_text import parse_json
from .sources import Source, from_base64, open_named_file, open_source, text_of
from .training_loops import TRAINER
from .values import Config, normalise, validate
from .yaml_text import parse_yaml

# This decides where no suffix does. A comment with "#" may open either format.
_STARTS_AS_JSON = re.compile(r"(?:\s|#.*\n)*(?:[{\[]|//|/\*)")
# These find the things that people paste in place of a config.
_ENVIRONMENT = re.compile(r"^- `(Accelerate|transformers)` version:", re.MULTILINE)
_BARE_MEMBER = re.compile(r'\s*"\w+"\s*:')
_SECTIONS = ("zero_optimization", "fp16", "bf16")


@dataclass(frozen=True)
class LoadedConfig:
    """A DeepSpeed config, with whatever else its source tells about the run."""

    name: str
    config: Config  # Numeric strings have become numbers, and "auto" is kept.
    notes: tuple[str, ...]  # They say where DeepSpeed's or Hugging Face's own loader would refuse the form.
    accelerate_keys: tuple[str, ...] = ()  # An accelerate config has these keys under deepspeed_config.
    driver: str | None = None  # The training loop is "trainer" for a recipe and for Trainer's checkpoint.
    asked_steps: int | None = None  # A recipe asks for this many accumulation steps.
    past_run: PastRun | None = None  # Only a checkpoint has one.
    model_facts: Recipe = field(default_factory=Recipe)


def read_config(source: str) -> LoadedConfig:
    """Read a file, a checkpoint's folder, "-" for standard input, JSON or base64. Raise ConfigError if unusable."""
    if os.path.exists(source) and is_checkpoint(Path(source)):
        return _read_stored_config(Path(source))
    opened, notes = open_source(source), list[str]()
    with _errors_naming(opened.name):
        tree = _read_tree(opened, notes)
        loaded = LoadedConfig(inert(opened.name), tree, ())
        if accelerate.is_launch_config(tree):
            section, named = accelerate.section_of(tree), None
            if (name := section.get(accelerate.FILE_KEY)) not in (None, "none"):
                named = _read_named(open_named_file(str(name), accelerate.FILE_KEY, opened.path, notes), notes)
            config = accelerate.build_config(tree, named, notes)
            loaded = replace(loaded, config=config, accelerate_keys=tuple(section))
        elif recipe.is_recipe(tree):
            config = _read_recipe(tree, opened, notes)
            steps, facts = recipe.asked_steps(tree), recipe.model_facts(tree)
            loaded = replace(loaded, config=config, driver=TRAINER, asked_steps=steps, model_facts=facts)
        _require_deepspeed_config(loaded.config)
    return replace(loaded, notes=tuple(map(inert, notes)))


@contextmanager
def _errors_naming(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _read_recipe(tree: Config, source: Source, notes: list[str]) -> Config:
    named = recipe.named_config(tree)
    if isinstance(named, dict):
        config = named
        _require_deepspeed_config(config)
    elif named.lstrip().startswith("{"):
        config = _read_named(Source(recipe.KEY, named.encode(errors="replace")), notes)
    else:
        config = _read_named(open_named_file(named, recipe.KEY, source.path, notes), notes)
    recipe.fill_in_auto(config, tree)
    return config


def _read_stored_config(place: Path) -> LoadedConfig:
    path, stored, past = read_checkpoint(place)
    notes: list[str] = []
    with _errors_naming(str(path)):
        if stored.lstrip().startswith("{") or from_base64(stored):
            source = Source("its config", stored.encode(errors="replace"))
        else:
            source = open_named_file(stored, "its config", path, [])
            notes.append(f"The checkpoint holds only the path of its config, so {source.name} was read as it is today.")
        config = _read_named(source, [])
    driver = TRAINER if past.under_trainer else None
    return LoadedConfig(inert(str(path.parent)), config, tuple(map(inert, notes)), driver=driver, past_run=past)


def _read_named(source: Source, notes: list[str]) -> Config:
    """Read a config that another file names or holds. It must be DeepSpeed's own, and so cannot name a third."""
    own_notes: list[str] = []
    with _errors_naming(source.name):
        config = _read_tree(source, own_notes)
        if accelerate.is_launch_config(config) or recipe.is_recipe(config):
            kind = "an accelerate config" if accelerate.is_launch_config(config) else "a recipe"
            raise ConfigError(f"this is {kind}, but the other file must name DeepSpeed's JSON.")
        _require_deepspeed_config(config)
    notes.extend(f"{Path(source.name).name}: {note}" for note in own_notes)
    return config


def _read_tree(source: Source, notes: list[str]) -> Config:
    text = text_of(source, notes)
    if not text.strip():
        raise ConfigError("it is empty.")
    _refuse_environment_report(text)
    suffix = source.path.suffix.lower() if source.path else ""
    is_json = suffix in (".json", ".hjson") or (suffix not in (".yaml", ".yml") and _STARTS_AS_JSON.match(text))
    try:
        tree = parse_json(text, notes) if is_json else parse_yaml(text)
    except ConfigError:
        _refuse_bare_members(text)
        raise
    if not isinstance(tree, dict):
        found = "a list" if isinstance(tree, list) else "no keys"
        raise ConfigError(f"line 1: it holds {found}, but a config is keys with values, in JSON or YAML.")
    if accelerate.is_launch_config(tree) or recipe.is_recipe(tree):
        return normalise(tree, [])  # These values reach DeepSpeed through a parser, so quotes do no harm.
    config = normalise(tree, notes)
    if is_json:
        return config
    if not any(key in config for key in recipe.DEEPSPEED_ONLY_KEYS):
        _refuse_bare_members(text)
        raise ConfigError(f"this YAML has neither accelerate's {accelerate.SECTION} nor zero_optimization.")
    notes.append("DeepSpeed's own keys in YAML: neither DeepSpeed nor Hugging Face loads that. Pass it as a dict.")
    return config


def _require_deepspeed_config(config: Config) -> None:
    if not any(key in known_keys("") for key in config):
        _refuse_lone_section(config)
        first = f" The first is {quoted(next(iter(config)))}." if config else ""
        raise ConfigError(f"not a DeepSpeed config: it has none of DeepSpeed's top-level keys.{first}")
    validate(config)


def _refuse_environment_report(text: str) -> None:
    if found := _ENVIRONMENT.search(text):
        raise ConfigError(
            f"this is the output of `{found[1].lower()} env`, and not a config. Give the file that it describes, such "
            "as accelerate's default_config.yaml, and the versions with --transformers and --accelerate."
        )


def _refuse_bare_members(text: str) -> None:
    """Call this only for a text that could not be read as a config."""
    if _BARE_MEMBER.match(text):
        raise ConfigError(
            "line 1: this is a fragment of a JSON config, without the outer { and }. Give the whole file."
        )


def _refuse_lone_section(config: Config) -> None:
    """Call this only for a mapping with none of DeepSpeed's top-level keys."""
    for section in _SECTIONS:
        if keys := [key for key in config if key in known_keys(section)]:
            raise ConfigError(
                f"this is a fragment, not a DeepSpeed config: it has keys of a section such as {section} "
                f"({listed(keys)}). Give the whole file."
            )
