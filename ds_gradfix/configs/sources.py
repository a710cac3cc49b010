"""Gets the text of a config from a file, from standard input, or from the argument itself."""

from __future__ import annotations

import base64
import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from .errors import MAX_BYTES, TOO_LARGE, ConfigError, clipped, error_at

STANDARD_INPUT = "-"
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]+={0,2}")


@dataclass(frozen=True)
class Source:
    """The bytes of a config, up to one past the limit, with the name that messages call it by."""

    name: str
    data: bytes
    path: Path | None = None
    inline: bool = False  # It was given as the argument itself.


def open_source(argument: str) -> Source:
    if argument == STANDARD_INPUT:
        if sys.stdin is None:
            raise ConfigError("standard input is closed.")
        return Source("standard input", sys.stdin.buffer.read(MAX_BYTES + 1))
    if not os.path.exists(argument):
        text = argument.strip()
        if len(text) > MAX_BYTES or text.startswith("{") or from_base64(text):
            return Source("the argument", text.encode(errors="replace"), inline=True)
        raise ConfigError(f"{clipped(argument) or 'the empty name'}: no such file, and neither JSON nor base64.")
    return _open_file(Path(argument))


def _open_file(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            return Source(str(path), file.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None


def open_named_file(name: str, key: str, naming_file: Path | None, notes: list[str]) -> Source:
    """Open the file that another one names. The path starts at the job's working directory, which is often above it."""
    path = Path(name)
    if os.path.exists(path):
        return _open_file(path)
    for folder in naming_file.absolute().parents if naming_file else ():
        if os.path.exists(folder / path):
            notes.append(f"The job looks for {path} in the working directory, so launch from {folder}.")
            return _open_file(folder / path)
    raise ConfigError(f"{key} names {clipped(name)}, and there is no such file.")


def text_of(source: Source, notes: list[str]) -> str:
    """Return the text, and add a note for each thing about its form that DeepSpeed or Hugging Face would refuse."""
    if len(source.data) > MAX_BYTES:
        raise ConfigError(f"{TOO_LARGE}.")
    text = _decode(source.data)
    if text.encode() != source.data:
        notes.append(
            "The file is not plain UTF-8. Hugging Face refuses JSON with a byte-order mark, and both it and "
            "DeepSpeed refuse other encodings. Save it as UTF-8 without a mark."
        )
    if inner := from_base64(text):
        if not source.inline:
            notes.append("Base64: DeepSpeed and Hugging Face decode it as the config argument, but not from a file.")
        elif len("".join(text.split())) % 4:
            notes.append("The base64 lacks its closing '=', so DeepSpeed and Hugging Face would refuse it.")
        return text_of(Source(source.name, inner), notes)
    if source.inline:
        notes.append("JSON as the argument: Hugging Face takes that, but DeepSpeed wants a path, a dict or base64.")
    if "\0" in text:
        raise error_at(text, text.index("\0"), "a NUL byte. This is not a text file.")
    return _without_fence(text.replace("\r\n", "\n").replace("\r", "\n"), notes)


def _decode(data: bytes) -> str:
    # Keys and numbers are ASCII, so a byte that cannot be decoded matters only to a comment or a name.
    return data.decode(json.detect_encoding(data), errors="replace")


def _without_fence(text: str, notes: list[str]) -> str:
    """A config pasted from a web page or a chat may still stand in Markdown's code fence."""
    body = text.strip()
    if not (body.startswith("```") and body.endswith("\n```")):
        return text
    notes.append("A Markdown code fence: DeepSpeed and Hugging Face would refuse it. Delete the two ``` lines.")
    return re.sub(r"```.*", "", text.rstrip().removesuffix("```"), count=1)


def from_base64(text: str) -> bytes | None:
    """Return the decoded config, or None if the text is not one in base64."""
    packed = "".join(text.split())
    if not _BASE64.fullmatch(packed):
        return None
    try:
        data = base64.urlsafe_b64decode(packed + "==")
    except ValueError:
        return None
    # A mistyped file name is often valid base64 too, but not of a text with keys.
    decoded = _decode(data)
    return data if ":" in decoded and "\ufffd" not in decoded else None
