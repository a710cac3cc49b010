"""Under ZeRO-3 a state dict holds tensors of size 0, and every writer takes those for the weights."""

from __future__ import annotations

import io
import logging
import sys
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from .. import messages
from ..compat.checkpoints import exports
from ..compat.engine import Engine
from ..compat.hooks import Call, process
from ..compat.hooks.process_calls import SavePretrained, TorchSave, Write
from ..errors import GradfixError
from ..run_info import Family, Harm
from ..utils.shadow import shadowed
from ..utils.types import Module, Tensor
from ._peft_files import has_injected_adapters, is_adapter_key, may_be_saved, saves_only_adapters
from .patch import EVERY_RELEASE, Affected, Patch

_ByKey = Mapping[str, Tensor]
SECONDS_AT_STAKE = 600.0  # An error ends the job, so it may cost at most this much training that no checkpoint holds.
_AS_ON_STOCK = "THE FILE LACKS THESE WEIGHTS."
_WHAT_WORKS = (
    f'Call trainer.save_model(folder) on all ranks. Or set "{exports.GATHER_KEY}": true, and call on all ranks either '
    "engine.save_16bit_model(folder), or state_dict = accelerator.get_state_dict(engine), whose result rank 0 can pass "
    "to save_pretrained(folder, state_dict=state_dict)."
)


@dataclass
class _Progress:
    saved_step: int = 0
    saved_time: float = field(default_factory=time.monotonic)
    gathered_step: int | None = None
    gathered: dict[int, exports.GatheredWeight] = field(default_factory=dict)


class _Saves:
    def __init__(self) -> None:
        self.engines: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()
        self.open: list[str] = []  # It has "judged" or "checkpoint" for each such save that is under way.

    @contextmanager
    def within(self, kind: str) -> Iterator[None]:
        self.open.append(kind)
        try:
            yield
        finally:
            self.open.remove(kind)

    def just_gathered(self) -> list[_Progress]:
        return [each for engine, each in self.engines.items() if each.gathered_step == exports.steps_of(engine)]

    def would_lose_training(self) -> bool:
        unsaved = (each for engine, each in self.engines.items() if each.saved_step != exports.steps_of(engine))
        return "checkpoint" in self.open or any(time.monotonic() - it.saved_time > SECONDS_AT_STAKE for it in unsaved)

    def still_held(self, params: list[Tensor]) -> exports.Weights:
        """Returns those weights that the script has gathered itself, and still has."""
        notes = ((param, each.gathered.get(id(param))) for each in self.just_gathered() for param in params)
        return {param: weight for param, note in notes if note and (weight := note.if_current(param)) is not None}


def note_engine(build: Call, engine: Any) -> None:
    build.proceed()
    if exports.is_zero3(engine):
        build.memory(_Saves).engines[engine] = _Progress()


def note_checkpoint(save: Call, engine: Any) -> object:
    """DeepSpeed's own checkpoints hold placeholders, and keep the weights in the optimizer's files."""
    result = _unjudged(save)
    if progress := save.memory(_Saves).engines.get(engine):
        progress.saved_step, progress.saved_time = exports.steps_of(engine), time.monotonic()
    return result


def note_gather(gather: Call, engine: Any) -> object:
    state_dict = gather.proceed()
    if progress := gather.memory(_Saves).engines.get(engine):
        progress.gathered_step = exports.steps_of(engine)
        progress.gathered = exports.note_gathered(engine, state_dict or {})
    return state_dict


def let_checkpoint_finish(save: Call, owner: object) -> object:
    with save.memory(_Saves).within("checkpoint"):
        return save.proceed()


def _object_to(call: Call, writer: str, found: _ByKey, outcome: str = _AS_ON_STOCK) -> None:
    """Raises if that is safe. Otherwise it warns, and `outcome` says what the caller will do."""
    trained = exports.trained_among(found.values())
    example = max(found, key=lambda key: found[key] in trained)
    text = (
        f"{writer} was given ZeRO-3's empty placeholders in place of {len(found)} weights, such as {example}. "
        f"Each rank has only a part of a weight. {_WHAT_WORKS}"
    )
    saves = call.memory(_Saves)
    # Before any engine exists, a later save may well replace the file.
    would_stop = trained and (call.settings.strict or (saves.engines and not saves.would_lose_training()))
    if call.settings.observe:
        text += f" {_AS_ON_STOCK}"
        if would_stop:
            text += " Without observe, the plugin would stop the run here, unless it could gather them."
    elif would_stop:
        call.acted()
        raise GradfixError(f"{text} Nothing was written. To write placeholders, set disable=placeholder-save.")
    else:
        if not trained:
            reason = "these weights are frozen"
        else:
            reason = "an error would lose what is not saved yet" if saves.engines else "no training has begun"
        text += f" {outcome} This is no error, because {reason}."
        if trained and "checkpoint" not in saves.open:
            for engine in map(Engine, saves.engines):  # The script's next lines may still save a checkpoint.
                engine.stop(PATCH.name, f"{writer} could not save {example}. {_WHAT_WORKS}", call.settings)
    messages.say(logging.WARNING, f"{text} (placeholder-save)")


def _unjudged(save: Call) -> object:
    """Runs the save, and keeps the guards of the writers that it calls quiet."""
    with save.memory(_Saves).within("judged"):
        return save.proceed()


def _guard(write: Write, writer: str) -> object:
    saves = write.memory(_Saves)
    if not saves.engines or "judged" in saves.open:
        return write.proceed()
    found = exports.find_placeholders(write.content, list(saves.engines))
    lacks_trained = exports.trained_among(found.values())
    # A script may well leave the frozen weights out of its gather, and never read them.
    if lacks_trained or (found and not any(each.numel() for _, each in exports.tensors_in(write.content))):
        _object_to(write, writer, found)
        return _unjudged(write)
    return write.proceed()


def guard_torch(save: TorchSave, _: None) -> object:
    return save.proceed() if isinstance(save.file, io.BytesIO) else _guard(save, "torch.save")


def guard_safetensors(save: Write, _: None) -> object:
    return _guard(save, "safetensors")


def guard_accelerate(save: Write, accelerator: Any) -> object:
    """It takes all placeholders for one shared tensor and drops them, so they may never reach a writer."""
    return _guard(save, "accelerator.save") if accelerator.is_main_process else save.proceed()


def _without_weights_file(save: SavePretrained) -> object:
    """Writes the config and the like, and leaves an earlier file of weights, or another rank's, as it is."""
    with shadowed(sys.modules[save.library], safe_save_file=lambda *args, **kwargs: None):
        return _unjudged(save)


def _with_weights(save: SavePretrained, model: Module, state_dict: dict[str, Tensor]) -> object:
    """For its own adapters, an older transformers asks the model, and ignores the state dict that it is given."""
    with shadowed(model, state_dict=lambda *args, **kwargs: dict(state_dict)):
        return save.proceed()


def save_whole_weights(save: SavePretrained, model: Module) -> object:
    given = save.state_dict
    if not any(map(exports.is_partitioned, model.parameters())):
        return save.proceed()
    if given is not None and not given:  # Trainer asks for just the config in this way.
        return _unjudged(save)
    state_dict = model.state_dict() if given is None else given
    lacking = found = exports.find_placeholders(state_dict, [model])
    if saves_only_adapters(model):
        lacking = may_be_saved(model, found)
        found = {key: param for key, param in found.items() if is_adapter_key(model, key)}
    if exports.trained_among(found.values()):
        return _replace_placeholders(save, model, state_dict, found, lacking)
    if found and save.is_main and not exports.trained_among(model.parameters()):  # A merge leaves such a model.
        _object_to(save, "save_pretrained", found)
        return _unjudged(save)
    if given is not None and has_injected_adapters(model) and not save.settings.observe:
        return _with_weights(save, model, {**model.state_dict(), **given})
    return save.proceed()


def _replace_placeholders(
    save: SavePretrained, model: Module, state_dict: _ByKey, found: _ByKey, lacking: _ByKey
) -> object:
    def write(weights: exports.Weights) -> object:
        save.acted()
        filled = {key: weights[param] for key, param in lacking.items() if param in weights}
        save.state_dict = whole = {**state_dict, **filled}
        return _with_weights(save, model, whole)

    saves, is_first, params = save.memory(_Saves), messages.is_first_rank(), list(lacking.values())
    # DeepSpeed's gather gives the weights to the first rank alone, and the others would overwrite its file.
    is_left_out = not is_first and bool(saves.just_gathered())
    if not save.settings.observe:
        if (held := saves.still_held(params)).keys() >= set(found.values()):
            return write(held)
        if save.is_main or not (is_first or is_left_out):
            with exports.all_ranks_export(params, f"save_pretrained {save.folder}") as agreed:
                if agreed:
                    weights = exports.gather(params, keep=is_first)
                    return write(weights) if is_first else _without_weights_file(save)
    is_spare = is_left_out or not save.is_main
    # A state dict of the script's own making may hold something that it needs.
    is_written = save.settings.observe or (save.state_dict is not None and not is_spare)
    if not is_spare:
        _object_to(save, "save_pretrained", found, _AS_ON_STOCK if is_written else "NO WEIGHTS WERE SAVED.")
    return _unjudged(save) if is_written else _without_weights_file(save)


PATCH = Patch(
    name="placeholder-save",
    summary="The saved file has tensors of size 0 in place of the weights.",
    affects=(Affected(EVERY_RELEASE, "ZeRO-3", lambda run: run.family is Family.ZERO3),),
    precondition="the script saves a state dict that it has not gathered, as save_pretrained does",
    process_hooks=(
        process.BUILD_ENGINE.on(note_engine),
        process.WRITE_CHECKPOINT.on(note_checkpoint),
        process.CONSOLIDATE.on(note_gather),
        process.TRAINER_SAVE_MODEL.on(let_checkpoint_finish),
        process.ACCELERATE_SAVE_STATE.on(let_checkpoint_finish),
        process.TORCH_SAVE.on(guard_torch),
        process.ACCELERATE_SAVE.on(guard_accelerate),
        *(point.on(guard_safetensors) for point in process.SAFETENSORS_SAVE),
        *(point.on(save_whole_weights) for point in process.SAVE_PRETRAINED),
    ),
    observes=True,
    harm=Harm.RUIN,
)
