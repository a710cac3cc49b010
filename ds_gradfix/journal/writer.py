"""Turns what a run shows into records. All that reaches a journal passes through here."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import messages
from ..fingerprint.parameter_stats import Rows
from ..interrupts import reraise_if_scripts
from ..settings import Settings
from ..step import StepRecord
from ..terminal import inert
from ..version import __version__
from .format import MAX_LINE_BYTES, VERSION, Record, compact
from .job_file import JobFile, as_line
from .origin import Origin
from .redaction import redacted_config, redacted_path, redacted_texts

_LIBRARIES = ("torch", "transformers", "accelerate", "peft")
_engines: Counter[str] = Counter()  # by folder
_jobs_of_this_process: set[str] = set()  # each engine keeps a file of its own


class Writer:
    """Every rank makes one, and only the first rank's writes, once it has been started."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._file: JobFile | None = None
        self._resumed: Origin | None = None  # until the first step: a job that only evaluates continues nothing
        self._has_steps = self._has_warned = False

    @property
    def is_on(self) -> bool:
        return self._file is not None

    def start(self, deepspeed: str | None, run: Record, patches: Record, config: Mapping[Any, Any]) -> None:
        if not messages.is_first_rank():
            return
        folder = os.path.abspath(os.path.expanduser(self._settings.journal or ""))
        _engines[folder] += 1
        versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
        start = {
            "version": VERSION,
            "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "releases": {"ds_gradfix": __version__, "deepspeed": deepspeed, **versions},
            "settings": {**asdict(self._settings), "journal": redacted_path(self._settings.journal or "")},
            "run": run,
            "patches": patches,
            "config": redacted_config(config, with_deepspeed=deepspeed is not None),
        }
        self._file = JobFile(Path(folder), _engines[folder], start)
        _jobs_of_this_process.add(self._file.job)
        self._append(b"")

    def origin(self, step: int) -> Origin | None:
        """For a checkpoint that is saved now."""
        if self._resumed is not None:
            return self._resumed._replace(step=step)
        return None if self._file is None else Origin(self._file.job, self._file.path.name, step)

    def write_resume(self, step: int, origin: Origin | None, path: str | None = None) -> None:
        """`origin` is that of the checkpoint, if the whole of its training state has been loaded."""
        fits = origin is not None and origin.step == step and origin.job not in _jobs_of_this_process
        if origin is not None or self._resumed is None or self._resumed.step != step:  # Weights alone may follow it.
            self._resumed = origin if fits and not self._has_steps else None
        self._write("resume", step=step, **({} if path is None else {"path": redacted_path(path)}))

    def write_step(self, record: StepRecord, rate: float | None, spike: float, changed_by: list[str]) -> None:
        content = {key: compact(value) if isinstance(value, float) else value for key, value in asdict(record).items()}
        rare = {"spike": compact(spike), "changed_by": changed_by}
        self._has_steps = True
        self._write("step", **content, rate=compact(rate), **{key: value for key, value in rare.items() if value})

    def write_fingerprints(self, step: int, data: list[float] | None, rows: Rows) -> None:
        tensors = {name: {kind: list(map(compact, row[kind])) for kind in row} for name, row in rows.items()}
        self._write("fingerprints", step=step, data=data and list(map(compact, data)), tensors=tensors)

    def write_layers(self, step: int, norms: Mapping[str, tuple[float, ...]]) -> None:
        self._write("layers", step=step, norms={name: list(map(compact, each)) for name, each in norms.items()})

    def write_texts(self, kind: str, **content: Any) -> None:
        """A record whose sentences may quote a path."""
        self._write(kind, **redacted_texts(content))

    def _write(self, kind: str, **content: Any) -> None:
        if not self.is_on:
            return
        line = as_line(kind, content)
        if len(line) > MAX_LINE_BYTES:
            self._warn_once(f"a {kind} record is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB")
        else:
            self._append(line)

    def _append(self, line: bytes) -> None:
        assert self._file is not None
        try:
            if self._resumed is not None and self._has_steps:
                resumed, self._resumed = self._resumed, None
                self._file.move_into(resumed.job, resumed.file)
                _jobs_of_this_process.add(self._file.job)
            self._file.append(line)
        except OSError as error:
            reraise_if_scripts(error)
            self._warn_once(error.strerror or str(error))

    def _warn_once(self, cause: str) -> None:
        assert self._file is not None
        if not self._has_warned:
            self._has_warned = True
            text = f"Could not write the journal {self._file.path} ({cause}). Training goes on without it for now."
            messages.warn(inert(text))
