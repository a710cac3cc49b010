"""A path, standard input or the argument itself -> text."""

from __future__ import annotations

import base64
import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from .limits import MAX_BYTES, TOO_LARGE, ConfigError, clipped

STANDARD_INPUT = "-"
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]+={0,2}")


@dataclass(frozen=True)
class Source:
    name: str
    data: bytes
    path: Path | None = None
    inline: bool = False  # given as the argument itself


def open_source(argument: str) -> Source:
    if argument == STANDARD_INPUT:
        if sys.stdin is None:
            raise ConfigError("standard input is closed.")
        return Source("standard input", sys.stdin.buffer.read(MAX_BYTES + 1))
    if not os.path.exists(argument):
        text = argument.strip()
        if len(text) > MAX_BYTES or text.startswith("{") or is_base64(text):
            return Source("the argument", text.encode(errors="replace"), inline=True)
        raise ConfigError(f"{clipped(argument) or 'the empty name'}: no such file, and neither JSON nor base64.")
    return open_file(Path(argument))


def open_file(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            return Source(str(path), file.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None


def find_named_file(name: str, key: str, naming_file: Path | None, notes: list[str]) -> Path:
    """The path is meant from the folder that the job is launched in, which is usually one above the naming file."""
    path = Path(name)
    if os.path.exists(path):
        return path
    for folder in naming_file.absolute().parents if naming_file else ():
        if os.path.exists(folder / path):
            notes.append(f"The job looks for {path} in the working directory, so launch from {folder}.")
            return folder / path
    raise ConfigError(f"{key} names {clipped(name)}, and there is no such file.")


def text_of(source: Source, notes: list[str]) -> str:
    if len(source.data) > MAX_BYTES:
        raise ConfigError(f"{TOO_LARGE}.")
    text = _decode(source.data, notes)
    inner = _from_base64(text)
    if inner is not None:
        if not source.inline:
            notes.append("Base64: DeepSpeed and Hugging Face decode it as the config argument, but not from a file.")
        elif len("".join(text.split())) % 4:
            notes.append("The base64 lacks its closing '=', so DeepSpeed and Hugging Face would refuse it.")
        text = _decode(inner, notes)
    elif source.inline:
        notes.append("JSON as the argument: Hugging Face takes that, but DeepSpeed wants a path, a dict or base64.")
    return _without_fence(text.replace("\r\n", "\n").replace("\r", "\n"), notes)


def _without_fence(text: str, notes: list[str]) -> str:
    """A config pasted from a web page or a chat may still stand in Markdown's code fence."""
    body = text.strip()
    if not (body.startswith("```") and body.endswith("\n```")):
        return text
    notes.append("A Markdown code fence: DeepSpeed and Hugging Face would refuse it. Delete the two ``` lines.")
    return re.sub(r"```.*", "", text.rstrip().removesuffix("```"), count=1)


def _decode(data: bytes, notes: list[str]) -> str:
    encoding = json.detect_encoding(data)
    text = data.decode(encoding, errors="replace")
    if "\ufffd" in text:
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        if not encoding.startswith("utf-8"):
            raise ConfigError(f"line {line}: broken {encoding.upper()}. Save it as UTF-8.")
        # Keys and numbers are ASCII, so a code page only matters to comments and names.
        notes.append(f"Line {line} is not UTF-8, so Hugging Face, and DeepSpeed on Linux, would refuse the file.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"line {line}: a NUL byte. This is not a text file.")
    if not encoding.startswith("utf-8"):
        notes.append(f"{encoding[:6].upper()}: DeepSpeed and Hugging Face would refuse it. Save the file as UTF-8.")
    elif encoding == "utf-8-sig":
        notes.append("A byte-order mark: DeepSpeed skips it, but Hugging Face refuses JSON that starts with one.")
    return text


def is_base64(text: str) -> bool:
    return _from_base64(text) is not None


def _from_base64(text: str) -> bytes | None:
    packed = "".join(text.split())
    if not _BASE64.fullmatch(packed):
        return None
    try:
        data = base64.urlsafe_b64decode(packed + "==")
        # A mistyped file name is often valid base64 too, but not of a text with keys.
        return data if ":" in data.decode(json.detect_encoding(data)) else None
    except ValueError:
        return None
