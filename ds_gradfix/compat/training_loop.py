"""The training loop that drives an engine: accelerate's Accelerator, and perhaps a Trainer around it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..run_info import Framework
from ..utils.graph import metadata_of
from ..utils.types import Node, Optimizer, Tensor
from ..versions import LibraryVersions
from . import waiting_updates
from .engine import Engine

TRAINER_MODULE = "transformers.trainer"
STEPS_ASKED = "ds_gradfix_steps_asked"
LABEL_COUNT = "num_items_in_batch"
_ASKED_BY_TRAINER = "ds_gradfix_asked_by_trainer"

# This is set while an Accelerator builds its engine.
preparing: ContextVar[TrainingLoop | None] = ContextVar("ds_gradfix_preparing", default=None)


class Counts(NamedTuple):
    """The accumulation steps as they were before accelerate reconciled them with DeepSpeed's config."""

    by_script: int  # The script has passed this to the Accelerator. A launch config overrules it.
    of_accelerator: int
    config_has_none: bool


class TrainingLoop:
    """Answers questions about the Accelerator and the Trainer of one engine.

    A window is the micro-batches of one optimizer step. The Trainer and the Accelerator are held weakly, since both
    hold the engine, which holds this. So either may be gone.
    """

    def __init__(self, accelerator: Any, trainer: Any, counts: Counts, optimizer: Optimizer | None) -> None:
        self._accelerator = weakref.ref(accelerator)
        self._trainer = weakref.ref(trainer) if trainer is not None else lambda: None
        self.counts = counts
        self.optimizer = optimizer  # This is the script's own, which accelerate may replace.
        self.is_trainer = trainer is not None
        self.counted_by_trainer: Tensor | int | None = None
        self.label_count: Tensor | int | None = None  # Trainer has counted these labels in the whole window.
        self.label_count_tensor: Tensor | None = None  # The model gets this in place of the count.
        self.label_count_version = 0
        self.clip_limit_is_auto = False  # accelerate has filled in the config's, and the user has named none.
        self.in_micro_batch = False  # The script is inside accumulate() or training_step.
        self.synced_before_accumulate = False  # This is `sync_gradients` as Trainer had left it.
        self.has_had_micro_batch = self.has_had_backward = self._has_held_back = False
        self.backwards = 0  # accelerator.backward() has run this often since optimizer.step() or a micro-batch began.
        self.waiting_update: Callable[[], object] | None = None  # This is an engine.step() that has been put off.
        self.updates_wait = False  # The last backward came after the script had shown that they must.
        asked = self._count_without_deepspeed()
        self.facts = Framework(
            is_trainer=self.is_trainer,
            library_versions=LibraryVersions(
                *(getattr(sys.modules.get(name), "__version__", None) for name in LibraryVersions._fields)
            ),
            accumulation_steps=asked,
            own_step=self.is_trainer and self.overrides("training_step"),
            own_loop=self.is_trainer and has_own_loop(trainer),
            count_is_lost=counts.config_has_none and asked > 1 and (self.is_trainer or counts.of_accelerator == asked),
            schedule=self._chosen("lr_scheduler_type", "linear"),
            optim=self._chosen("optim", "adamw_torch"),
        )
        # A loop that has replaced Trainer's may never tell accelerate where its windows end.
        self._marks_windows = not self.facts.own_loop
        # transformers 4.46.0 and 4.46.1 count the labels too, but expect accelerate to divide.
        self.averages_loss = self.is_trainer and self.facts.library_versions.meets("transformers>=4.46.2")

    @property
    def trainer(self) -> Any:
        return self._trainer()

    def _chosen(self, name: str, usual: str) -> str:
        """Returns an argument of Trainer's, unless it has the usual default, or that of a front end's own class."""
        if not self.is_trainer:
            return ""
        arguments = self.trainer.args
        values = (getattr(arguments, name), getattr(type(arguments), name, usual))
        given, default = (str(getattr(each, "value", each)) for each in values)
        return "" if given in (usual, default) else given

    def _count_without_deepspeed(self) -> int:
        if self.is_trainer:
            return int(self.trainer.args.gradient_accumulation_steps)
        return self.counts.by_script if self.counts.by_script > 1 else self.counts.of_accelerator

    @property
    def accumulation_steps(self) -> int:
        """Returns the count that the loop goes by now."""
        trainer, accelerator = self.trainer, self._accelerator()
        source = trainer.args if trainer is not None else accelerator
        return int(getattr(source, "gradient_accumulation_steps", 1))

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        self.catch_up()
        was_in, self.in_micro_batch, self.has_had_micro_batch, self.backwards = self.in_micro_batch, True, True, 0
        try:
            yield
        finally:
            self.in_micro_batch = was_in

    def begin_backward(self, sync_gradients: bool) -> None:
        self.catch_up()
        self.backwards, self.has_had_backward = self.backwards + 1, True
        self._has_held_back |= not sync_gradients

    @property
    def sets_sync_gradients(self) -> bool:
        """The loop uses accumulate(), or sets that flag by hand."""
        return self.is_trainer or self.has_had_micro_batch or self._has_held_back

    def put_off(self, step: Callable[[], object], engine: Engine) -> None:
        """A second backward of the same micro-batch joins the update that already waits."""

        def update() -> None:
            self.waiting_update = None
            # On stock, what a scheduler sets from now on holds only for the next update.
            changed = [(group, key, group[key], old) for group, key, old in settings if group[key] is not old]
            for group, key, _, old in changed:
                group[key] = old
            step()
            for group, key, later, _ in changed:
                group[key] = later

        groups = engine.user_optimizer.param_groups
        settings = [(group, key, value) for group in groups for key, value in group.items() if key != "params"]
        if self.waiting_update is None:
            self.waiting_update = update
            if engine.at_boundary:  # Any other step only counts, and needs no other rank.
                waiting_updates.put_off(update, engine.raw)

    def take_update(self) -> None:
        if self.waiting_update is not None:
            waiting_updates.vote(self.waiting_update)
        if self.waiting_update is not None:
            self.waiting_update()

    def catch_up(self) -> None:
        """The script goes on to other work. Within a micro-batch, that may be a further part of the same loss."""
        if not self.in_micro_batch:
            self.take_update()

    def loses_count(self, engine: Engine) -> bool:
        """During accelerator.backward(), says whether the engine's windows are not as long as the script has asked."""
        asked = self.facts.accumulation_steps
        counts_itself = self.accumulation_steps == asked if self.has_had_micro_batch else self._has_held_back
        return asked not in (1, engine.accumulation_steps) and not (counts_itself and engine.is_told_boundaries)

    def restore_accumulation_steps(self) -> None:
        """Newer versions of accelerate replace the Accelerator's count with DeepSpeed's."""
        if not self.is_trainer and (accelerator := self._accelerator()) is not None:
            accelerator.gradient_accumulation_steps = self.counts.of_accelerator

    def window_ends(self, engine: Engine) -> bool | None:
        """Says whether the loop steps after the coming micro-batch. Returns None if the engine cannot go by that."""
        accelerator = self._accelerator()
        if accelerator is None or not (self.is_trainer or self.accumulation_steps == engine.accumulation_steps):
            return None
        self._marks_windows |= not accelerator.sync_gradients
        if self._marks_windows and self._ends_short_epoch(accelerator.gradient_state):
            return True
        return bool(accelerator.sync_gradients) if self._marks_windows else None

    def _ends_short_epoch(self, state: Any) -> bool:
        """Before 4.46, Trainer tells accelerate of the end of such an epoch only after the backward.

        4.46.0 and 4.46.1 also tell it beforehand, but accumulate() overwrites that.
        """
        versions = self.facts.library_versions
        if not (self.is_trainer and versions.meets("transformers<4.46.2")):
            return False
        if versions.meets("transformers>=4.46"):
            return self.synced_before_accumulate and not self.facts.own_loop
        loader = state.active_dataloader
        is_last = state.end_of_dataloader and sys.modules[TRAINER_MODULE].has_length(loader)
        return is_last and len(loader) <= self.accumulation_steps

    @property
    def has_used_accumulate(self) -> bool:
        accelerator = self._accelerator()
        return accelerator is None or accelerator.step > 0 or bool(accelerator.gradient_state.end_of_dataloader)

    @property
    def steps_taken(self) -> int | None:
        """Returns None without a Trainer, since a script's own loop keeps its count to itself."""
        return None if self.trainer is None else int(self.trainer.state.global_step)

    @property
    def steps_asked(self) -> int:
        """How often the loop has called optimizer.step() at the end of a window. It may never do so."""
        return sum(vars(each).get(STEPS_ASKED, 0) for each in getattr(self._accelerator(), "_optimizers", ()))

    @property
    def ranks_in_label_count(self) -> int:
        """Trainer multiplies the loss by this, since DeepSpeed takes the mean over the ranks."""
        arguments = self.trainer.args
        return int(arguments.world_size) if getattr(arguments, "average_tokens_across_devices", False) else 1

    def note_label_count(self, given: Tensor | int | None) -> None:
        """Takes the count that training_step is given, unless a subclass has replaced Trainer's with its own."""
        counts_itself = hasattr(self.trainer, "_get_num_items_in_batch") and self.overrides("_get_num_items_in_batch")
        self.label_count = given if given is self.counted_by_trainer and not counts_itself else None
        self.label_count_tensor = None

    @staticmethod
    def note_computed_loss(loss: object, asked_by_trainer: bool) -> None:
        """Marks what compute_loss has returned, and whether Trainer's own training_step has asked for it."""
        if (node := getattr(loss, "grad_fn", None)) is not None:
            metadata_of(node)[_ASKED_BY_TRAINER] = asked_by_trainer

    @staticmethod
    def is_computed_loss(node: Node) -> bool:
        return _ASKED_BY_TRAINER in metadata_of(node)

    @staticmethod
    def is_made_by_trainer(node: Node) -> bool:
        """Returns whether Trainer's own training_step has applied this operation to what compute_loss returned."""
        marks = (metadata_of(each).get(_ASKED_BY_TRAINER) for each, _ in node.next_functions if each is not None)
        return _ASKED_BY_TRAINER not in metadata_of(node) and any(marks)

    @property
    def scheduler(self) -> Any:
        """Returns the scheduler that the loop steps for this optimizer, without accelerate's wrapper, or None."""
        if self.trainer is not None:
            return getattr(self.trainer.lr_scheduler, "scheduler", self.trainer.lr_scheduler)
        prepared = (each.scheduler for each in getattr(self._accelerator(), "_schedulers", ()))
        return next((each for each in prepared if getattr(each, "optimizer", None) == self.optimizer), None)

    def overrides(self, method: str) -> bool:
        return not _is_trainers_own(getattr(self.trainer, method))


def has_own_loop(trainer: Any) -> bool:
    return not _is_trainers_own(getattr(trainer, "_inner_training_loop", None))


def _is_trainers_own(method: object) -> bool:
    return getattr(method, "__module__", None) == TRAINER_MODULE
