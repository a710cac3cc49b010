"""Collects the evidence about one folder."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..audit import state_file
from ..compat.checkpoints.contents import Checkpoint
from ..configs.checkpoint import PastRun, find_checkpoint, read_checkpoint, read_state_file
from ..errors import GradfixError
from ..utils.side_files import SideFileError
from ..utils.stored_tensors import StoredTensor
from . import trainer_log
from .against import Comparison
from .evidence import Evidence
from .exports import SUFFIXES, Export, as_trained, find_export
from .values import Progress, Values, judge_values

ShowProgress = Callable[[Sequence[Path]], Progress]  # It is given the files that are about to be read.


@dataclass(frozen=True)
class FolderReport:
    name: str
    checkpoint: Path | None  # This is its first file.
    past_run: PastRun | None
    evidence: Evidence


def holds_tensors(source: str) -> bool:
    """Tell a folder or a model's file from a config."""
    return os.path.exists(source) and (os.path.isdir(source) or source.endswith(SUFFIXES))


def check_folder(place: Path, show: ShowProgress) -> FolderReport:
    """Read the latest checkpoint in the folder, the export in it or else beside that checkpoint, and Trainer's log."""
    evidence, first_file = Evidence(), find_checkpoint(place)
    past = None if first_file is None else read_checkpoint(first_file)[2]
    export = find_export(place, evidence) if first_file is None or place.is_dir() else None
    if export is None and first_file is not None and place in first_file.parent.parent.parents:
        export = find_export(first_file.parent.parent, evidence)
    if first_file is not None and past is not None:
        _read_checkpoint(Checkpoint(first_file), past, evidence, show)
    elif export is None:
        raise GradfixError(f"{place} is a folder without a DeepSpeed checkpoint or an exported model.")
    if export is not None:
        _read_export(export, None, evidence, show)
    evidence.is_conclusive = bool(evidence.checked)
    beside = [first_file.absolute().parent.parent] if first_file else []
    logs = (path for home in (place, *beside) if (path := home / trainer_log.NAME).exists())
    log = next(logs, None)
    log_shows_plugin = log is not None and trainer_log.judge_log(log, evidence)
    if log_shows_plugin and past and past.plugin == "stock":
        past = replace(past, plugin="cannot tell")
    return FolderReport(str(place), first_file, past, evidence)


def check_export(place: Path, against: Path, show: ShowProgress) -> FolderReport:
    """Compare the export with a checkpoint, whose tensors are not read."""
    evidence = Evidence()
    if (first_file := find_checkpoint(against)) is None:
        raise GradfixError(f"--against takes a DeepSpeed checkpoint, and there is none at {against}.")
    past = read_checkpoint(first_file)[2]
    try:
        saved = read_state_file(first_file.parent, past.steps)
    except SideFileError as problem:
        raise GradfixError(f"{problem}, so there is nothing to compare with.") from None
    if saved is None:
        raise GradfixError(
            f"{first_file.parent} has no {state_file.NAME}, so there is nothing to compare with. A run writes it if "
            "the plugin and its audit are on. Without --against, the export is checked alone."
        )
    if not os.path.exists(place) or (export := find_export(place, evidence)) is None:
        raise GradfixError(f"There is no exported model at {place}. Give its folder or its file.")
    _read_export(export, Comparison(Checkpoint(first_file), saved, export), evidence, show)
    return FolderReport(str(place), first_file, past, evidence)


def _read_checkpoint(checkpoint: Checkpoint, past: PastRun, evidence: Evidence, show: ShowProgress) -> None:
    values: dict[str, Values] = defaultdict(Values)
    progress, unread = show(checkpoint.files), []
    for path in checkpoint.files:
        for name, tensor in checkpoint.tensors_of(path):
            if tensor is None:
                unread.append(name)
            else:
                values[name].read(tensor, progress)
    judge_values(values, "the checkpoint", evidence, has_trained=past.steps != 0)
    evidence.leave_out("unread", "In the checkpoint, these are of a kind that is not read", unread)
    if absent := checkpoint.absent_shards():
        evidence.leave_out("unread", f"The shards of {absent} of {checkpoint.ranks} ranks are not in this folder.")
    if folders := sorted(path.name for path in checkpoint.folder.iterdir() if path.is_dir()):
        evidence.leave_out("unread", f"The checkpoint's subfolders were not read: {', '.join(folders[:4])}.")


def _read_export(export: Export, comparison: Comparison | None, evidence: Evidence, show: ShowProgress) -> None:
    parts, progress = as_trained(export.tensors, comparison.sources if comparison else ()), show(export.files)
    once: dict[tuple[StoredTensor, ...], Values] = {}  # Tied weights share their bytes.
    for own in dict.fromkeys(map(tuple, parts.values())):
        once[own] = Values.with_fingerprint() if comparison else Values()
        for part in own:
            once[own].read(part, progress)
    values = {name: once[tuple(own)] for name, own in parts.items()}
    if not export.tensors:
        evidence.find("empty", f"{export.path.name} holds no tensor.")
    shapes = comparison.shapes if comparison else {}
    placeholders = (name for name, it in export.tensors.items() if it and it.shape == (0,) and "float" in it.dtype)
    empty = (name for name in placeholders if shapes.get(name) != (0,))
    evidence.find("empty", "These are empty, as when ZeRO-3's weights are saved without being gathered", empty)
    judge_values(values, "the export", evidence)
    if comparison:
        comparison.judge(parts, values, evidence)
    else:
        unread = (name for name, each in export.tensors.items() if each is None)
        evidence.leave_out("unread", "In the export, these are of a kind that is not read", unread)
