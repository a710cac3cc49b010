"""Unless the config asks for a gather, the calls that export a ZeRO-3 model write no weights.

Each still gives its caller stock's answer, since scripts fall back to a DeepSpeed checkpoint on that. Ours comes after.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .. import messages
from ..compat.checkpoints import exports
from ..compat.hooks import Call, process
from ..compat.hooks.process_calls import OfSavedModel, TrainerSave
from ..interrupts import reraise_if_from_script
from ..run_info import Family, Harm
from ._peft_files import may_be_saved, saves_only_adapters
from .patch import EVERY_RELEASE, Affected, Patch

_REMEDY = f'Set "{exports.GATHER_KEY}": true, and make the call on all ranks. (missing-export)'


@dataclass
class _Checkpoints:
    count: int = 0


@contextmanager
def _extra_file(call: Call, is_writer: bool) -> Iterator[None]:
    """Stock would not have written the file, so a failure must not end the run."""
    try:
        yield
        call.acted()
    except Exception as error:
        reraise_if_from_script(error)
        if is_writer:  # An older accelerate raises on each rank that has nothing to write.
            messages.say(logging.WARNING, f"The weights could not be exported: {error!r} (missing-export)")


def _repeat_with_gather(save: Call, engine: Any, name: str, answer: str) -> None:
    if not save.settings.observe:
        with exports.all_ranks_export(filter(exports.is_partitioned, engine.parameters()), name) as agreed:
            if agreed:
                with _extra_file(save, messages.is_first_rank()), exports.gathering_on_save(engine):
                    save.proceed()
                    messages.warn(f"{name} {answer}, but the plugin has written the weights all the same. {_REMEDY}")
                return
    if messages.is_first_rank() or not save.settings.observe:
        messages.say(logging.WARNING, f"{name} HAS SAVED NOTHING, and {answer}. {_REMEDY}")


def export_from_engine(save: Call, engine: Any) -> object:
    saved = save.proceed()
    if saved is False and exports.is_zero3(engine):
        _repeat_with_gather(save, engine, "save_16bit_model", "returns False")
    return saved


def export_from_accelerate(save: OfSavedModel, accelerator: object) -> object:
    try:
        return save.proceed()
    except ValueError as error:
        if exports.GATHER_KEY in str(error) and exports.is_zero3(save.model):
            _repeat_with_gather(save, save.model, "accelerator.save_model", "raises a ValueError")
        raise


def count_checkpoint(save: Call, engine: object) -> object:
    save.memory(_Checkpoints).count += 1
    return save.proceed()


def export_from_trainer(save: TrainerSave, trainer: Any) -> None:
    checkpoints, model = save.memory(_Checkpoints), trainer.model
    before = checkpoints.count
    save.proceed()
    if checkpoints.count == before or not exports.is_zero3(trainer.model_wrapped):  # It has not had to fall back.
        return
    only_adapters = saves_only_adapters(model)
    if save.is_checkpoint and not only_adapters:  # It resumes from DeepSpeed's files, and the gather is turned off.
        return
    state_dict, folder = model.state_dict(), trainer.args.output_dir if save.folder is None else save.folder
    found = exports.find_placeholders(state_dict, [model])
    wanted = may_be_saved(model, found) if only_adapters else found
    if not save.settings.observe:
        with exports.all_ranks_export(wanted.values(), "Trainer.save_model", surely_here=True) as agreed:
            if agreed:
                weights = exports.gather(wanted.values(), keep=trainer.args.should_save)
                whole = {key: value for key, value in state_dict.items() if key not in found}
                with _extra_file(save, trainer.args.should_save):
                    if trainer.args.should_save:
                        trainer._save(folder, state_dict={**whole, **{key: weights[it] for key, it in wanted.items()}})
                        messages.info(f"The plugin has added the whole weights to {folder}. (missing-export)")
                return
    messages.warn(f"In {folder}, only DeepSpeed's checkpoint has the weights, for zero_to_fp32.py to read. {_REMEDY}")


PATCH = Patch(
    name="missing-export",
    summary="save_16bit_model writes nothing, and Trainer's save_model writes no model, or an empty adapter.",
    affects=(
        Affected(
            EVERY_RELEASE,
            f"ZeRO-3 without {exports.GATHER_KEY}",
            lambda run: run.family is Family.ZERO3 and not any(map(run.is_on, exports.GATHER_SETTINGS)),
        ),
    ),
    precondition="the script exports the model",
    process_hooks=(
        process.SAVE_16BIT_MODEL.on(export_from_engine),
        process.ACCELERATE_SAVE_MODEL.on(export_from_accelerate),
        process.WRITE_CHECKPOINT.on(count_checkpoint),
        process.TRAINER_SAVE_MODEL.on(export_from_trainer),
    ),
    observes=True,
    harm=Harm.RUIN,
)
