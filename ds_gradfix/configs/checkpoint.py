"""Reads the release and the config from a checkpoint. It runs no code from the pickle, and reads no tensor."""

from __future__ import annotations

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..audit import state_file
from ..compat import config_rules as rules
from ..utils.side_files import SideFileError
from ..utils.stored_tensors import LARGEST_JSON, UnreadableFile, read_pickle, read_small_json
from .errors import MAX_BYTES, TOO_LARGE, ConfigError

_MAX_SUBFOLDERS = 3  # This is enough for output/checkpoint-500/global_step500.


@dataclass(frozen=True)
class PastRun:
    """What a checkpoint tells about the run that saved it. The fields are keys of `check --json`."""

    release: str
    steps: int | None
    had_plugin: bool
    under_trainer: bool
    transformers: str | None
    plugin: str = "stock"  # It may also be "observed", "repaired", "partly repaired", "unrepaired" or "cannot tell".
    repairs: dict[str, int] | None = None  # Each patch that was on has been so since this many steps were taken.

    def was_repaired(self, patch: str) -> bool | None:
        """Say whether the patch was on in every step, or return None if the checkpoint does not show it."""
        return None if self.plugin == "cannot tell" else (self.repairs or {}).get(patch) == 0


def is_checkpoint(path: Path) -> bool:
    return path.is_dir() or (path.name.endswith("_states.pt") and path.is_file())


def find_checkpoint(place: Path) -> Path | None:
    """Return the first model file of the latest checkpoint in a folder. A checkpoint's file stands for itself."""
    if not place.is_dir():
        return place if is_checkpoint(place) else None
    patterns = ("*/" * depth + name for depth in range(_MAX_SUBFOLDERS + 1) for name in rules.FIRST_MODEL_FILES)
    found = (path for pattern in patterns for path in place.glob(pattern) if path.is_file())
    return max(found, key=lambda path: (path.stat().st_mtime, len(str(path)), str(path)), default=None)


def read_checkpoint(place: Path) -> tuple[Path, str, PastRun]:
    """Return the file that was read, its config (as JSON, or as the argument that DeepSpeed got), and the run."""
    if (path := find_checkpoint(place)) is None:
        raise ConfigError(
            f"{place} is a folder without a DeepSpeed checkpoint: it has no {rules.FIRST_MODEL_FILES[0]}. "
            "A model that was saved alone does not tell how it was trained."
        )
    try:
        state = read_pickle(path)
    except UnreadableFile as problem:
        raise ConfigError(str(problem)) from None
    release, config, steps = (
        dict.get(state, key) if isinstance(state, dict) else None for key in rules.CHECKPOINT_KEYS
    )
    if not isinstance(release, str) or not isinstance(config, (dict, str)):
        raise ConfigError(f"{path} holds no release and config of DeepSpeed's. Check the run's config instead.")
    above, steps = path.absolute().parent.parent, steps if isinstance(steps, int) and 0 <= steps < 2**63 else None
    plugin, repairs = _plugins_part(path.parent, steps)
    past = PastRun(
        release=release,
        steps=steps,
        had_plugin=path.with_name(state_file.NAME).exists(),
        under_trainer=(above / "trainer_state.json").exists(),
        transformers=_transformers_version(above / "config.json"),
        plugin=plugin,
        repairs=repairs,
    )
    return path, config if isinstance(config, str) else _as_json(config, path), past


def read_state_file(folder: Path, steps: int | None) -> state_file.Saved | None:
    """Like `state_file.read`, within a limit on memory, and only if the file is that of this checkpoint."""
    path = folder / state_file.NAME
    if path.exists() and not (path.is_file() and path.stat().st_size <= LARGEST_JSON):
        raise SideFileError(f"{path} is not a regular file of at most {LARGEST_JSON >> 20} MiB")
    saved = state_file.read(folder)
    if saved is not None and saved.step != steps:  # A run without the plugin has saved under the same tag.
        raise SideFileError(f"{path} is from step {saved.step}, and the checkpoint beside it from step {steps}")
    return saved


def _plugins_part(folder: Path, steps: int | None) -> tuple[str, dict[str, int] | None]:
    try:
        saved = read_state_file(folder, steps)
    except SideFileError:
        return "cannot tell", None
    if saved is None:  # With its audit off, the plugin may still have left another of its files.
        return "cannot tell" if any(folder.glob("ds_gradfix*.json")) else "stock", None
    if saved.observed:
        return "observed", None
    if not saved.repairs:
        return "cannot tell" if saved.repairs is None else "unrepaired", saved.repairs
    return "partly repaired" if saved.disabled or any(saved.repairs.values()) else "repaired", saved.repairs


def _as_json(config: dict[Any, Any], path: Path) -> str:
    """Encode it piece by piece, since a few shared references can stand for billions of values."""
    text = io.StringIO()
    try:
        for piece in json.JSONEncoder(skipkeys=True, default=lambda value: None).iterencode(config):
            text.write(piece)
            if text.tell() > MAX_BYTES:
                raise ValueError(TOO_LARGE)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the config in {path} is unusable ({error}).") from None
    return text.getvalue()


def _transformers_version(path: Path) -> str | None:
    try:
        return read_small_json(path, "transformers_version", str)
    except UnreadableFile:
        return None
