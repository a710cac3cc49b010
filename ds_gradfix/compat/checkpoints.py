"""Where DeepSpeed keeps a checkpoint, and how much of it a load asks for."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .calls import Load, Save
from .engine import Engine


def folder_of_save(save: Save, engine: Engine) -> Path:
    return Path(str(save.folder), f"global_step{engine.steps_taken}" if save.tag is None else str(save.tag))


def folder_of_load(load: Load, result: Any) -> Path | None:
    """The one that the script asked for, which need not be the one that was read. None if there was none."""
    if not Load.found_checkpoint(result):
        return None
    return Path(result[0]).parent if load.tag is None else Path(str(load.folder), str(load.tag))


def is_whole(load: Load, engine: Engine) -> bool:
    """Whether it is to bring the masters and the optimizer's state as they were."""
    raw = engine.raw
    from_rounded = raw.zero_optimization() and not raw.zero_load_from_fp32_weights()
    return bool(load.with_optimizer and not load.module_only and not from_rounded)
