"""Appends records to one engine's file. Each is one write, so a kill can tear only the last."""

from __future__ import annotations

import json
import math
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from .. import messages
from ..layers.survey import Rows
from ..settings import Settings
from ..step import StepRecord
from ..version import __version__
from .format import VERSION, compact, file_name

_LIBRARIES = ("torch", "transformers", "accelerate", "peft")
_SECRET = re.compile("api_?key|password|secret", re.IGNORECASE)
_BLOCK = 2**16
_engines: Counter[str] = Counter()  # by folder


class Writer:
    """Every rank makes one, and only the first rank's writes."""

    def __init__(self, folder: str) -> None:
        folder = os.path.abspath(os.path.expanduser(folder))
        _engines[folder] += 1
        self.path, self.is_on = Path(folder, file_name(_engines[folder])), messages.is_first_rank()
        self._start: bytes = b""  # until it has been written
        self._may_be_torn, self._has_failed = True, False

    def start(self, settings: Settings, deepspeed: str | None, **content: Any) -> None:
        releases = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
        releases = {"ds_gradfix": __version__, "deepspeed": deepspeed, **releases}
        now = time.strftime("%Y-%m-%dT%H:%M:%S%z")
        record = {"version": VERSION, "time": now, "releases": releases, "settings": asdict(settings), **content}
        self._start = _line("start", _as_json(record))
        self._append(b"")

    def write(self, kind: str, **content: Any) -> None:
        if self.is_on:
            self._append(_line(kind, content))

    def write_step(self, record: StepRecord, rate: float | None, spike: float, changed_by: list[str]) -> None:
        content = {key: compact(value) if isinstance(value, float) else value for key, value in asdict(record).items()}
        rare = {"spike": compact(spike), "changed_by": changed_by}
        self.write("step", **content, rate=compact(rate), **{key: value for key, value in rare.items() if value})

    def write_fingerprints(self, step: int, data: list[float] | None, rows: Rows) -> None:
        tensors = {name: {kind: list(map(compact, row[kind])) for kind in row} for name, row in rows.items()}
        self.write("fingerprints", step=step, data=data and list(map(compact, data)), tensors=tensors)

    def _append(self, line: bytes) -> None:
        """The file is opened anew each time, so that a folder which is moved or freed up is found again."""
        if not self.is_on:
            return
        try:
            if self._may_be_torn:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                if self._may_be_torn:
                    _drop_torn_line(file)
                file.write(self._start + line)
            self._start, self._may_be_torn = b"", False
        except (OSError, ValueError) as error:
            if not self._has_failed:
                cause = getattr(error, "strerror", None) or error
                messages.warn(
                    f"Could not write the journal {self.path} ({cause}). Training goes on without it for now."
                )
            self._may_be_torn = self._has_failed = True


def _line(kind: str, content: Mapping[str, Any]) -> bytes:
    return json.dumps({"type": kind, **content}, separators=(",", ":")).encode() + b"\n"


def _drop_torn_line(file: IO[bytes]) -> None:
    end = size = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - _BLOCK))
        with suppress(ValueError):
            end = start + file.read(end - start).rindex(b"\n") + 1
            break
        end = start
    if end < size:
        file.truncate(end)


def _as_json(value: Any) -> Any:
    """A config may hold anything, a logger's key too."""
    if isinstance(value, Mapping):
        return {str(key): "hidden" if _SECRET.search(str(key)) else _as_json(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_as_json, value))
    is_plain = value is None or isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)
