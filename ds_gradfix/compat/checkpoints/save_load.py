"""Where DeepSpeed keeps a checkpoint, and how much of it a load asks for."""

from __future__ import annotations

import filecmp
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ...interrupts import reraise_if_from_script
from ...utils.lazy import torch
from ...utils.saved_files import read_untrusted, unless_unreadable
from ...utils.shadow import shadowed
from ...utils.types import Optimizer, Tensor
from ..engine import Engine
from ..hooks.calls import Load, Save
from ..hooks.points import ENGINE

CONFIG_NOTE = "ds_gradfix_config"
_CONSOLIDATE = "get_fp32_state_dict_from_zero_checkpoint"
_COMPARED_ELEMENTS = 2**20
_TRIAL_ON_A_COPY = b"(dict(state_dict), return_empty_tensor=True)"


def folder_of_save(save: Save, engine: Engine) -> Path:
    return Path(str(save.folder), f"global_step{engine.steps_taken}" if save.tag is None else str(save.tag))


def is_first_on_its_disk(engine: Engine) -> bool:
    return (engine.raw.local_rank if engine.raw.use_node_local_storage() else engine.raw.global_rank) == 0


def folder_of_load(load: Load, result: Any) -> Path | None:
    """Returns the folder that the script asked for, which need not be the one that was read, or None if none was."""
    if not Load.found_checkpoint(result):
        return None
    return Path(result[0]).parent if load.tag is None else Path(str(load.folder), str(load.tag))


def is_whole(load: Load, engine: Engine) -> bool:
    """Returns whether the load is meant to restore the master weights and the optimizer state exactly."""
    raw = engine.raw
    from_rounded = raw.zero_optimization() and not raw.zero_load_from_fp32_weights()
    return bool(load.with_optimizer and not load.module_only and not from_rounded)


def is_universal(engine: Engine) -> bool:
    return bool(engine.raw.load_universal_checkpoint())


def source_of_universal(folder: Path, candidates: Iterable[Path]) -> Path | None:
    """Finds the checkpoint that this universal one was converted from."""
    copy = min(folder.glob("*model_states.pt"), default=None) if (folder / "zero").is_dir() else None
    if copy is None:
        return None
    for candidate in candidates:
        with unless_unreadable():
            if (candidate / copy.name).is_file() and _is_source(candidate, copy):
                return candidate
    return None


def side_file(folder: Path, name: str) -> Path:
    """A universal checkpoint has none of our files, but the one that it was made from may lie beside it."""
    try:
        if not (folder / name).exists():
            beside = (path.parent for path in folder.parent.glob(f"*/{name}"))
            folder = source_of_universal(folder, beside) or folder
    except OSError as error:
        reraise_if_from_script(error)
    return folder / name


def is_of_pipeline(folder: Path) -> bool:
    return any(folder.glob("layer_*model_states.pt"))


def _is_source(candidate: Path, copy: Path) -> bool:
    """The converter copies the model's file. That of a pipeline holds no weights, though, and may be rewritten."""
    if not is_of_pipeline(candidate):
        return filecmp.cmp(candidate / copy.name, copy)
    original, copied = read_untrusted(candidate / copy.name), read_untrusted(copy)
    if any(original[key] != copied[key] for key in ("global_steps", "param_shapes")):
        return False
    # The first rank's master weights begin with the first weight. Its tensor-parallel slice is a corner of the whole.
    group = [bool(shapes) for shapes in original["param_shapes"]].index(True)
    name, shape = next(iter(original["param_shapes"][group].items()))
    saved = first_shard(candidate, copy.name)["single_partition_of_fp32_groups"][group]
    whole = read_untrusted(copy.parent / "zero" / name / "fp32.pt")["param"]
    converted = whole[tuple(map(slice, shape))].flatten()
    count = min(saved.numel(), converted.numel(), _COMPARED_ELEMENTS)
    return count > 0 and bool(torch.equal(saved[:count], converted[:count]))


def first_shard(folder: Path, model_file: str) -> dict[str, Any]:
    """Reads the optimizer state of the first data-parallel rank among those that share this model file."""
    (path,) = folder.glob(f"*zero_pp_rank_0_{model_file.replace('model_states', 'optim_states')}")
    return read_untrusted(path)["optimizer_state_dict"]


def noting_configured_clipping(engine: Engine) -> AbstractContextManager[None]:
    """Makes a save record gradient_clipping wherever its own record of the config will not do.

    Older releases save the config as it was given, which may be only a path, and none for MoE layers. And a script that
    saves the client state which a load has returned writes the earlier run's config over this one's.
    """
    raw, note = engine.raw, {CONFIG_NOTE: {"gradient_clipping": engine.launch_clipping}}
    is_recorded = isinstance(raw.config, Mapping) and not raw.has_moe_layers
    is_recorded &= _clipping_in(engine.config) == engine.launch_clipping

    def noting(write: Callable[..., Any]) -> Callable[..., Any]:
        def write_with_note(*args: Any, **kwargs: Any) -> Any:
            entries = kwargs.get("client_state")
            if entries is not None and ("ds_config" in entries or not is_recorded):
                kwargs["client_state"] = {**entries, **note}
            return write(*args, **kwargs)

        return write_with_note

    return shadowed(raw, **{name: noting(getattr(raw, name)) for name in ("_save_checkpoint", "_save_moe_checkpoint")})


def mending_export_script(engine: Engine) -> AbstractContextManager[None]:
    """The script's trial run for the shards' sizes empties the state dict that it is given. So we give it a copy."""
    raw = engine.raw
    copy_script = raw._copy_recovery_script

    def copy_and_mend(folder: str) -> None:
        copy_script(folder)
        path = Path(folder, "zero_to_fp32.py")
        path.write_bytes(path.read_bytes().replace(b"(state_dict, return_empty_tensor=True)", _TRIAL_ON_A_COPY))

    return shadowed(raw, _copy_recovery_script=copy_and_mend)


def _clipping_in(config: Mapping[str, Any]) -> object:
    """A missing key gives this release's default."""
    return importlib.import_module("deepspeed.runtime.config").get_gradient_clipping(config)


def saved_config(result: Any) -> Mapping[str, Any]:
    """Returns the config of the checkpoint that a load has found. It is empty if only the config's path was saved."""
    config = result[1].get("ds_config")
    return config if isinstance(config, Mapping) else {}


def saved_release(result: Any) -> str | None:
    release = result[1].get("ds_version")
    return release.removesuffix("+unknown") if isinstance(release, str) else None


def config_changes_clipping(engine: Engine, result: Any) -> bool:
    """Returns whether gradient_clipping is known to differ from that of the run that saved the checkpoint."""
    entries = result[1] if Load.found_checkpoint(result) else {}
    saved = entries.get(CONFIG_NOTE, entries.get("ds_config"))
    return isinstance(saved, Mapping) and _clipping_in(saved) != engine.launch_clipping


def consolidates_zero3(engine: Engine) -> bool:
    """Returns whether a ZeRO-3 load without optimizer state puts the weights together from all ranks' files."""
    return _CONSOLIDATE in vars(sys.modules[ENGINE.module]) and not engine.raw.has_moe_layers


def consolidating(tag: object) -> AbstractContextManager[None]:
    """Makes such a load put together the checkpoint with this tag, and not the latest one."""
    module = sys.modules[ENGINE.module]
    if tag is None:
        return nullcontext()
    consolidate = vars(module)[_CONSOLIDATE]
    return shadowed(module, **{_CONSOLIDATE: lambda folder, *args, **kwargs: consolidate(folder, str(tag))})


@contextmanager
def state_lent(lender: Optimizer, borrower: Optimizer, masters: Iterable[Tensor]) -> Iterator[None]:
    """Lends CPU Adam the state that a torch optimizer keeps for these master weights."""
    lent = {master: state for master in masters if (state := lender.state.get(master))}
    borrower.state.update({master: {**state, "step": int(state["step"])} for master, state in lent.items()})
    try:
        yield
    finally:
        for master in lent:
            del borrower.state[master]
