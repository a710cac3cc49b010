"""The file beside a checkpoint. docs/audit.md describes its format."""

from __future__ import annotations

import hashlib
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..compat.checkpoints import save_load
from ..interrupts import reraise_if_scripts
from ..terminal import inert
from .state import Print, State

NAME = "ds_gradfix.json"
VERSION = 1


class Unusable(Exception):
    """Its text says why."""

    def __init__(self, text: str) -> None:
        super().__init__(inert(text))


@dataclass(frozen=True)
class Saved:
    step: int
    releases: dict[str, str]
    state: State
    left_out: list[str]
    observed: bool = False  # the run was stock's, and the plugin only looked on
    configured_clip_limit: float | None = None


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write(folder: Path, saved: Saved) -> None:
    """In one move, so that a kill leaves the whole file or none."""
    fingerprints = {
        kind: {
            name: [each.dtype, *(float(f"{value:.8g}") for value in each.values)]
            for name, each in prints.items()
            if all(map(math.isfinite, each.values))  # a mask of -inf has no fingerprint
        }
        for kind, prints in saved.state.items()
    }
    content = {"version": VERSION, "step": saved.step, "releases": saved.releases, "fingerprints": fingerprints}
    content.update(left_out=saved.left_out, observed=saved.observed, configured_clip_limit=saved.configured_clip_limit)
    draft = folder / f"{NAME}.{os.getpid()}.tmp"
    try:
        draft.write_text(json.dumps({**content, "sha256": _digest(content)}, separators=(",", ":")), encoding="utf-8")
        draft.replace(folder / NAME)
    finally:
        draft.unlink(missing_ok=True)


def may_be_stocks(folder: Path) -> bool:
    try:
        saved = read(folder)
    except Unusable:
        return False  # the audit speaks of that
    return saved is None or saved.observed


def path_for(folder: Path) -> Path:
    """A universal checkpoint has no file of its own, but the one that it was made from may lie beside it."""
    try:
        if not (folder / NAME).exists():
            beside = (path.parent for path in folder.parent.glob(f"*/{NAME}"))
            folder = save_load.source_of_universal(folder, beside) or folder
    except OSError as error:
        reraise_if_scripts(error)
    return folder / NAME


def read(folder: Path) -> Saved | None:
    """None if there is no file."""
    path = path_for(folder)
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != VERSION:
            raise Unusable(f"{path} has version {content['version']!r}, and this release reads version {VERSION}")
        if content.pop("sha256") != _digest(content):
            raise Unusable(f"{path} is damaged (its checksum is wrong)")
        state = {
            kind: {name: Print(dtype, values) for name, (dtype, *values) in prints.items()}
            for kind, prints in content["fingerprints"].items()
        }
        later_keys = content.get("observed", False), content.get("configured_clip_limit")
        return Saved(content["step"], content["releases"], state, content["left_out"], *later_keys)
    except FileNotFoundError:
        return None
    except OSError as error:
        reraise_if_scripts(error)
        raise Unusable(f"{path} cannot be read ({error.strerror})") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reraise_if_scripts(error)
        raise Unusable(f"{path} is damaged ({type(error).__name__}: {error})") from None
