"""Saves the micro-batch of a bad step or a spike, if `capture` names a folder."""

from __future__ import annotations

import os
import tempfile
from dataclasses import asdict
from pathlib import Path

from ..compat import parallel
from ..interrupts import reraise_if_from_script
from ..step import Incident
from ..terminal import inert
from ..utils.lazy import torch
from ..utils.side_files import VERSION, discard
from .base import Callback
from .forwards import Input, KeptForward, StepForwards, mapped

MOST_FILES = 32


def capture(callback: Callback, incident: Incident) -> str:
    """Call it on every rank, within `run_collective`. Returns a sentence, or "" if there is nothing to say."""
    if not callback.settings.capture or incident.rank is None:
        return ""
    text = _save(callback, incident) if incident.rank == parallel.own_rank() else ""
    return max(callback.exchange(parallel.gather_everywhere, inert(text)))


def _save(callback: Callback, incident: Incident) -> str:
    kept, folder = callback.sibling(StepForwards).finished, Path(callback.settings.capture or "").expanduser()
    forwards = [_as_plain_data(each) for number, each in kept.used_forwards() if number == incident.micro_batch]
    if not forwards:
        return f"The micro-batch is not saved: {kept.gap or 'its inputs were not recorded'}."
    path = None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if len(list(folder.glob("step-*.pt"))) >= MOST_FILES:
            return f"The micro-batch is not saved: {folder} already holds {MOST_FILES} of them."
        handle, path = tempfile.mkstemp(".pt", f"step-{incident.step}-rank-{incident.rank}-", folder)
        with os.fdopen(handle, "wb") as file:
            torch.save({"version": VERSION, **asdict(incident), "forwards": forwards}, file)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter.
        reraise_if_from_script(error)
        if path is not None:
            discard(Path(path))
        return f"The micro-batch could not be saved in {folder} ({getattr(error, 'strerror', 'the write failed')})."
    return f"Rank {incident.rank} has saved micro-batch {incident.micro_batch} as {path}"


def _as_plain_data(forward: KeptForward) -> dict[str, object]:
    args, kwargs = mapped(forward.inputs, lambda it: it.values.cpu() if isinstance(it, Input) else it)
    (cpu, device, *_), dtype = forward.state.random, forward.state.autocast_dtype
    return {"args": args, "kwargs": kwargs, "cpu_rng_state": cpu, "device_rng_state": device, "autocast_dtype": dtype}
