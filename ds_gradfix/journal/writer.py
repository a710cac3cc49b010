"""Turns what a run shows into records. Runs with and without DeepSpeed both write through here."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from .. import messages
from ..compat.optimizers.hyperparameters import numeric_settings
from ..fingerprint.parameter_stats import Rows, plain_name
from ..interrupts import reraise_if_from_script
from ..settings import Settings
from ..step import StepRecord
from ..step.recent import spike_size
from ..terminal import inert
from ..utils.introspection import learning_rate_of
from ..utils.lazy import torch
from ..utils.types import Module, Optimizer, Tensor
from ..version import __version__
from .format import MAX_LINE_BYTES, TIME_FORMAT, VERSION, Record, compact
from .job_file import JobFile, as_line
from .origin import Origin
from .redaction import redacted_config, redacted_path, redacted_texts

_LIBRARIES = ("torch", "transformers", "accelerate", "peft")
_engines: Counter[str] = Counter()  # They are counted for each folder.
_jobs_of_this_process: set[str] = set()  # No engine continues one of these, so each keeps a file of its own.


def describe_run(model: Module, optimizer: Optimizer, precision: str, ranks: int, accumulation_steps: int) -> Record:
    """Returns what a diff must know of a run to tell rounding from a real difference."""
    if precision == "fp32" and any(param.is_cuda for param in model.parameters()) and _multiplies_in_tf32():
        precision = "tf32"
    drops = any(isinstance(each, torch.nn.modules.dropout._DropoutNd) and each.p > 0 for each in model.modules())
    return {
        "model": type(model).__name__,
        "optimizer": type(optimizer).__name__,
        "precision": precision,
        "ranks": ranks,
        "accumulation_steps": accumulation_steps,
        "dropout": drops,
    }


def _multiplies_in_tf32() -> bool:
    """From torch 2.9 on, the older getter raises once a script has used the newer switch. The newer one knows both."""
    if hasattr(torch.backends, "fp32_precision"):
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return torch.get_float32_matmul_precision() != "highest"


class Writer:
    """Writes one engine's journal. Every rank has a writer, but only the first rank's writes, and only after `start`.

    After a resume, it moves into the journal of the checkpoint's job at the first step. It waits until then because a
    job that only evaluates continues nothing. A write that fails costs one warning.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._file: JobFile | None = None
        self._resumed: Origin | None = None
        self._learning_rate: float | None = None
        self._groups: list[Record] = []
        self._has_steps = self._has_warned = False

    @property
    def is_on(self) -> bool:
        return self._file is not None

    def start(self, deepspeed: str | None, run: Record, patches: Record, config: Mapping[str, object]) -> None:
        if not messages.is_first_rank():
            return
        folder = os.path.abspath(os.path.expanduser(self._settings.journal or ""))
        _engines[folder] += 1
        versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
        folders = {name: redacted_path(it) for name in ("journal", "capture") if (it := getattr(self._settings, name))}
        start = {
            "version": VERSION,
            "time": time.strftime(TIME_FORMAT),
            "releases": {"ds_gradfix": __version__, "deepspeed": deepspeed, **versions},
            "settings": {**asdict(self._settings), **folders},
            "run": run,
            "patches": patches,
            "config": redacted_config(config, with_deepspeed=deepspeed is not None),
        }
        self._file = JobFile(Path(folder), _engines[folder], start)
        _jobs_of_this_process.add(self._file.job)
        self._append(b"")

    def origin(self, step: int) -> Origin | None:
        """Returns the origin of a checkpoint that is saved now."""
        if self._resumed is not None:
            return self._resumed._replace(step=step)
        return None if self._file is None else Origin(self._file.job, self._file.path.name, step)

    def write_resume(self, step: int, origin: Origin | None, path: str | None = None) -> None:
        """`origin` is that of the checkpoint, if the whole of its training state has been loaded."""
        fits = origin is not None and origin.step == step and origin.job not in _jobs_of_this_process
        # A load of the same step's weights alone may follow a resume, and does not cancel it.
        if origin is not None or self._resumed is None or self._resumed.step != step:
            self._resumed = origin if fits and not self._has_steps else None
        self._write("resume", step=step, **({} if path is None else {"path": redacted_path(path)}))

    def note_learning_rate(self, optimizer: Optimizer) -> None:
        """Call it before the scheduler moves on. The largest counts, and none if a group has a function for it."""
        groups = optimizer.param_groups
        is_unknown = any(callable(group.get("lr")) for group in groups)
        self._learning_rate = None if is_unknown else max(map(learning_rate_of, groups), default=None)

    def note_groups(self, optimizer: Optimizer, params: Iterable[Iterable[Tensor]], model: Module) -> None:
        """Call it before the scheduler moves on from a fingerprinted step. `params` are those of each group."""
        names: dict[Tensor, str] = {param: plain_name(name) for name, param in model.named_parameters()}
        self._groups = [
            {
                "settings": {key: compact(value) for key, value in numeric_settings(optimizer, group).items()},
                "parameters": [names[param] for param in own if param in names and param.requires_grad],
            }
            for group, own in zip(optimizer.param_groups, params)
        ]

    def write_step(self, record: StepRecord, typical_norm: float | None, changed_by: Sequence[str] = ()) -> None:
        content = {key: compact(value) if isinstance(value, float) else value for key, value in asdict(record).items()}
        content["rate"], self._learning_rate = compact(self._learning_rate), None
        if spike := compact(spike_size(record.grad_norm_pre_clip, typical_norm, record.clip_limit, record.skip_reason)):
            content["spike"] = spike
        if changed_by:
            content["changed_by"] = changed_by
        self._has_steps = True
        self._write("step", **content)

    def write_fingerprints(self, step: int, seen: Mapping[str, list[float]], rows: Rows) -> None:
        """`seen` has the fields about the inputs and the loss."""
        tensors = {name: {kind: list(map(compact, row[kind])) for kind in row} for name, row in rows.items()}
        fields = {"data": None, **{key: list(map(compact, values)) for key, values in seen.items()}}
        self._write("fingerprints", step=step, **fields, groups=self._groups, tensors=tensors)

    def write_layers(self, step: int, norms: Mapping[str, tuple[float, ...]]) -> None:
        self._write("layers", step=step, norms={name: list(map(compact, each)) for name, each in norms.items()})

    def write_texts(self, kind: str, **content: object) -> None:
        """Writes a record whose sentences may quote a path."""
        self._write(kind, **redacted_texts(content))

    def _write(self, kind: str, **content: object) -> None:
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
            reraise_if_from_script(error)
            self._warn_once(error.strerror or str(error))

    def _warn_once(self, cause: str) -> None:
        assert self._file is not None
        if not self._has_warned:
            self._has_warned = True
            text = f"Could not write the journal {self._file.path} ({cause}). Training goes on without it for now."
            messages.warn(inert(text))
