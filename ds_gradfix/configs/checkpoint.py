"""Reads the release and the config from a checkpoint. It runs no code from the pickle, and reads no tensor."""

from __future__ import annotations

import io
import json
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..audit import state_file
from ..compat import config_rules as rules
from ..utils.saved_files import Anything
from .errors import MAX_BYTES, TOO_LARGE, ConfigError

_LARGEST_PICKLE = 2**28  # The tensors are stored beside the pickle, and do not count.
_MAX_SUBFOLDERS = 3  # This is enough for output/checkpoint-500/global_step500.


@dataclass(frozen=True)
class PastRun:
    """What a checkpoint tells about the run that saved it. The fields are keys of `check --json`."""

    release: str
    steps: int | None
    had_plugin: bool
    under_trainer: bool
    transformers: str | None


class _InertUnpickler(pickle._Unpickler):
    """Builds a harmless stand-in for every class and function that the pickle names.

    It derives from the unpickler in Python, since the one in C sizes a table by an index that the file gives.
    """

    def find_class(self, module: str, name: str) -> Any:
        is_mapping = (module, name) == ("collections", "OrderedDict")
        # Each call gets a new class, because a pickle can change the one that it is given.
        return type("Inert", (OrderedDict if is_mapping else Anything,), {})

    def persistent_load(self, identifier: object) -> None:
        return None


def is_checkpoint(path: Path) -> bool:
    return path.is_dir() or (path.name.endswith("_states.pt") and path.is_file())


def read_checkpoint(place: Path) -> tuple[Path, str, PastRun]:
    """Return the file that was read, its config (as JSON, or as the argument that DeepSpeed got), and the run."""
    path = _latest_file(place) if place.is_dir() else place
    state = _unpickle(path)
    release, config, steps = (state.get(key) for key in rules.CHECKPOINT_KEYS)
    if not isinstance(release, str) or not isinstance(config, (dict, str)):
        raise ConfigError(f"{path} holds no release and config of DeepSpeed's. Check the run's config instead.")
    above = path.absolute().parent.parent
    past = PastRun(
        release=release,
        steps=steps if isinstance(steps, int) and 0 <= steps < 2**63 else None,
        had_plugin=path.with_name(state_file.NAME).exists(),
        under_trainer=(above / "trainer_state.json").exists(),
        transformers=_transformers_version(above / "config.json"),
    )
    return path, config if isinstance(config, str) else _as_json(config, path), past


def _latest_file(folder: Path) -> Path:
    patterns = ("*/" * depth + name for depth in range(_MAX_SUBFOLDERS + 1) for name in rules.FIRST_MODEL_FILES)
    found = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    if not found:
        raise ConfigError(
            f"{folder} is a folder without a DeepSpeed checkpoint: it has no {rules.FIRST_MODEL_FILES[0]}. "
            "A model that was saved alone does not tell how it was trained."
        )
    return max(found, key=lambda path: (path.stat().st_mtime, len(str(path)), str(path)))


def _unpickle(path: Path) -> dict[Any, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            (entry,) = (each for each in archive.infolist() if each.filename.endswith("/data.pkl"))
            if entry.file_size > _LARGEST_PICKLE:
                raise ValueError(f"its pickle has {entry.file_size:,} bytes")
            state = _InertUnpickler(io.BytesIO(archive.read(entry))).load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {str(error)[:100]}"
        raise ConfigError(f"{path} cannot be read as a file of torch.save ({cause}). Was it copied whole?") from None
    return state if isinstance(state, dict) else {}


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
        version = json.loads(path.read_bytes())["transformers_version"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return version if isinstance(version, str) else None
