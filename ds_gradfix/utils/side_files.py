"""Writes and reads the small JSON files beside a checkpoint.

A checkpoint loads without them, so trouble with one never stops a run.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from .. import messages
from ..interrupts import reraise_if_from_script
from ..terminal import inert

VERSION = 1
Content = TypeVar("Content")


class SideFileError(Exception):
    """A file cannot be written or read. The text names the file and the cause, and has no full stop."""

    def __init__(self, text: str) -> None:
        super().__init__(inert(text))


def write_atomically(path: Path, text: str) -> None:
    """Write a draft and rename it, so that a kill or a full disk never leaves half a file."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")  # A file from tempfile would be private to its owner.
    try:
        draft.write_text(text, encoding="utf-8")
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        reraise_if_from_script(error)
        discard(path)  # An earlier file would describe a checkpoint that has been overwritten.
        raise SideFileError(f"Could not write {path} ({error.strerror})") from None
    finally:
        discard(draft)


def discard(path: Path) -> None:
    """Delete the file, if it exists and can be deleted."""
    try:
        path.unlink()
    except (OSError, ValueError) as error:
        reraise_if_from_script(error)


def read_json(path: Path, parse: Callable[[dict[str, Any]], Content]) -> Content | None:
    """Return the parsed content, or None if there is no file. `parse` raises a ValueError to give its own reason."""
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != VERSION:
            raise SideFileError(f"{path} has version {content['version']!r}, and this release reads version {VERSION}")
        return parse(content)
    except FileNotFoundError:
        return None
    except OSError as error:
        reraise_if_from_script(error)
        raise SideFileError(f"{path} cannot be read ({error.strerror})") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        reraise_if_from_script(error)
        reason = error if isinstance(error, ValueError) else "a value is missing or of the wrong type"
        raise SideFileError(f"{path} is damaged ({reason})") from None


def write_beside(path: Path, content: Mapping[str, object]) -> None:
    """Write the content with its version, and warn if that fails."""
    try:
        write_atomically(path, json.dumps({"version": VERSION, **content}))
    except SideFileError as problem:
        messages.warn(f"{problem}. The checkpoint does not need it.")


def read_beside(path: Path, checked: Callable[[dict[str, Any]], Content], consequence: str) -> Content | None:
    """Like `read_json`, but an unusable file gives None and a warning that ends in `consequence`."""
    try:
        return read_json(path, checked)
    except SideFileError as problem:
        messages.warn(f"{problem}, {consequence}.")
        return None
