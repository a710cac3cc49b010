"""The audit's file beside a checkpoint. docs/formats.md describes its format."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..compat.checkpoints import save_load
from ..fingerprint.sketch import WIDTH
from ..utils.side_files import VERSION, SideFileError, read_json, write_atomically
from .state import StateFingerprints, TensorFingerprint

NAME = "ds_gradfix.json"


class Group(NamedTuple):
    """One of the optimizer's parameter groups."""

    settings: dict[str, list[float]]
    steps: dict[str, list[int]]  # Each parameter has its master's step count, and how many of those it has missed.


@dataclass(frozen=True)
class Saved:
    """The content of the file."""

    step: int
    releases: dict[str, str]
    state: StateFingerprints
    left_out: list[str]  # These kinds of state were saved without a fingerprint.
    observed: bool  # The run had `observe` on, so it trained as on stock DeepSpeed.
    configured_clip_limit: float | None
    repairs: dict[str, int] | None = None  # Each patch has been on since so many steps were taken.
    disabled: Sequence[str] = ()
    groups: Sequence[Group] = ()  # There are none if the replicas' differed.


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write(folder: Path, saved: Saved) -> None:
    fingerprints = {
        kind: {
            name: [each.dtype, *(float(f"{value:.8g}") for value in each.values)]
            for name, each in by_name.items()
            if all(map(math.isfinite, each.values))  # A mask of -inf has no fingerprint.
        }
        for kind, by_name in saved.state.items()
    }
    content = {"version": VERSION, "step": saved.step, "releases": saved.releases, "fingerprints": fingerprints}
    content.update(left_out=saved.left_out, observed=saved.observed, configured_clip_limit=saved.configured_clip_limit)
    content.update(repairs=saved.repairs, disabled=list(saved.disabled), groups=[it._asdict() for it in saved.groups])
    write_atomically(folder / NAME, json.dumps({**content, "sha256": _digest(content)}, separators=(",", ":")))


def read(folder: Path) -> Saved | None:
    """Return None if there is no file, and raise SideFileError if it is unusable."""
    return read_json(save_load.side_file(folder, NAME), _parse)


def _parse(content: dict[str, Any]) -> Saved:
    if content.pop("sha256") != _digest(content):
        raise ValueError("its checksum is wrong")
    state = {
        kind: {name: TensorFingerprint(dtype, values) for name, (dtype, *values) in by_name.items()}
        for kind, by_name in content["fingerprints"].items()
    }
    if not all(len(each.values) == WIDTH + 1 for by_name in state.values() for each in by_name.values()):
        raise ValueError("a fingerprint has the wrong length")
    limit, repairs = content.get("configured_clip_limit"), content.get("repairs")
    optional = content.get("observed", False), limit, repairs, content.get("disabled", ())
    groups = [Group(each["settings"], each["steps"]) for each in content.get("groups", ())]
    return Saved(content["step"], content["releases"], state, content["left_out"], *optional, groups)


def may_lack(folder: Path, repairs: Collection[str]) -> bool:
    """Whether the checkpoint may have been trained without one of these."""
    try:
        saved = read(folder)
    except SideFileError:
        return False  # The resume check warns of that.
    return saved is None or saved.observed or any(name in repairs for name in saved.disabled)
