"""Where DeepSpeed keeps a checkpoint, and how much of it a load asks for."""

from __future__ import annotations

import filecmp
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from .calls import Load, Save
from .engine import Engine
from .lazy import torch
from .seams import ENGINE
from .shadow import shadowed

_CONSOLIDATE = "get_fp32_state_dict_from_zero_checkpoint"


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


def is_universal(engine: Engine) -> bool:
    return bool(engine.raw.load_universal_checkpoint())


def source_of_universal(folder: Path, candidates: Iterable[Path]) -> Path | None:
    """The checkpoint that this one was converted from. The converter copies the model's files unchanged."""
    copy = min(folder.glob("*model_states.pt"), default=None) if (folder / "zero").is_dir() else None
    if copy is None:
        return None
    originals = (each / copy.name for each in candidates)
    return next((each.parent for each in originals if each.is_file() and filecmp.cmp(each, copy)), None)


def consolidates_zero3() -> bool:
    """Whether a ZeRO-3 load without the optimizer's state puts the weights together from all ranks' files."""
    return _CONSOLIDATE in vars(sys.modules[ENGINE.module])


def is_split_by_model(engine: Engine) -> bool:
    """Its checkpoint then has files for each model-parallel rank, which cannot be put together."""
    return bool(engine.raw.mp_world_size > 1)


def zero_files_without_state(engine: Engine) -> AbstractContextManager[None]:
    """Before 0.13, a load of the module alone takes the optimizer's state from them too."""
    load = engine.raw._load_zero_checkpoint
    return shadowed(engine.raw, _load_zero_checkpoint=lambda *args, **_: load(*args, load_optimizer_states=False))


def load_own_partitions(engine: Engine, folder: Path, result: Any) -> bool:
    """Of ZeRO-3's weights alone, after the load that gave `result`. False where they were saved in another layout."""
    raw, wrapper = engine.raw, engine.raw.optimizer
    saved, own = (
        [list(group.items()) for group in groups or ()]
        for groups in (result[1].get("param_shapes"), raw._get_zero_param_shapes())
    )
    if saved != own or raw.loaded_checkpoint_dp_world_size != raw.seq_dp_world_size or wrapper.swap_optimizer:
        return False
    kept = {name: getattr(wrapper, name) for name in ("loss_scaler", "dynamic_loss_scale", "overflow")}
    wrapper.checkpoint_event_prologue()
    with shadowed(wrapper, **kept):
        loaded = raw._load_zero_checkpoint(str(folder.parent), folder.name, load_optimizer_states=False)
    wrapper.checkpoint_event_epilogue()
    return bool(loaded)


def consolidating(tag: object) -> AbstractContextManager[None]:
    """Inside, that takes this tag, and not the latest."""
    module = sys.modules[ENGINE.module]
    if tag is None:
        return nullcontext()
    consolidate = vars(module)[_CONSOLIDATE]
    return shadowed(module, **{_CONSOLIDATE: lambda folder, *args, **kwargs: consolidate(folder, str(tag))})


def saved_buffers(path: str) -> dict[str, Any]:
    """From the model's file, whose path a load returns."""
    saved = _read_lazily(Path(path))
    module = saved.get("module") or {}
    return {name: module[name] for name in saved.get("buffer_names") or () if name in module}


def saved_groups(universal_folder: Path) -> list[dict[str, Any]]:
    """The settings of each parameter group of a ZeRO-3 run."""
    groups = _read_lazily(universal_folder / "zero" / "optimizer_state.pt")["optimizer_state_dict"]["param_groups"]
    return [{key: value for key, value in group.items() if key != "params"} for group in groups]


def _read_lazily(path: Path) -> Any:
    """Only for a file that DeepSpeed has just unpickled itself."""
    return torch.load(str(path), map_location="cpu", weights_only=False, mmap=True)


@contextmanager
def state_lent(lender: Any, borrower: Any, masters: list[Any]) -> Iterator[None]:
    """Inside, CPU Adam holds the state that a torch optimizer keeps for these masters."""
    lent = {master: state for master in masters if (state := lender.state.get(master))}
    borrower.state.update({master: {**state, "step": int(state["step"])} for master, state in lent.items()})
    try:
        yield
    finally:
        for master in lent:
            del borrower.state[master]
