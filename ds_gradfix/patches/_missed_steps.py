"""Keeps beside a checkpoint how many steps each parameter has missed. DeepSpeed's own files stay as they are."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ..compat import parallel
from ..compat.checkpoints import save_load
from ..compat.hooks.calls import Load, Save
from ..compat.optimizers.adapter import OptimizerAdapter
from ..utils.side_files import discard, read_beside, write_beside

FILE = "ds_gradfix_missed.json"


def save_counts(save: Save, adapter: OptimizerAdapter) -> object:
    """It writes first, so that DeepSpeed's barrier and its `latest` come after the file."""
    engine, missed = adapter.engine, adapter.usage.missed
    own = {name: missed[param] for name, param in engine.model.named_parameters() if param in missed}
    counts = {name: count for part in parallel.gather_over_model(engine, own) for name, count in part.items()}
    if save_load.is_first_on_its_disk(engine):
        path = save_load.folder_of_save(save, engine) / FILE
        discard(path)
        if counts:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_beside(path, {"step": engine.steps_taken, "missed": counts})
    return save.proceed()


def load_counts(load: Load, adapter: OptimizerAdapter) -> object:
    result = load.proceed()
    folder, engine = save_load.folder_of_load(load, result), adapter.engine
    if folder is not None and load.with_optimizer and not load.module_only:
        consequence = "so every parameter goes on with its flat buffer's step count"
        step, counts = read_beside(save_load.side_file(folder, FILE), _checked, consequence) or (None, {})
        # Stock may have overwritten the checkpoint, and left the file.
        named = engine.model.named_parameters() if step == engine.steps_taken else ()
        adapter.usage.missed = Counter({param: counts[name] for name, param in named if counts.get(name)})
    return result


def _checked(content: dict[str, Any]) -> tuple[int, dict[str, int]]:
    if not all(type(count) is int and 0 <= count < 2**53 for count in (content["step"], *content["missed"].values())):
        raise ValueError("its counts are not whole numbers from 0")
    return content["step"], content["missed"]
