"""Small JSON files beside a checkpoint. It loads without them, so trouble with one is only a warning."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from .. import messages
from ..interrupts import reraise_if_scripts
from ..terminal import inert

VERSION = 1
Content = TypeVar("Content")


def write_beside(path: Path, content: Mapping[str, Any]) -> None:
    try:
        path.write_text(json.dumps({"version": VERSION, **content}), encoding="utf-8")
    except OSError as error:
        reraise_if_scripts(error)
        messages.warn(inert(f"Could not write {path} ({error.strerror}). The checkpoint does not need it."))


def read_beside(path: Path, checked: Callable[[dict[str, Any]], Content], consequence: str) -> Content | None:
    """None if there is no file, or if `checked` raises."""
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != VERSION:
            raise ValueError(f"it is not version {VERSION} of the format")
        return checked(content)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        reraise_if_scripts(error)
        messages.warn(inert(f"Could not read {path} ({error}), {consequence}."))
        return None
