"""The framework that drives an engine, in the plugin's own words: an Accelerator, and perhaps a Trainer around it."""

from __future__ import annotations

import sys
import weakref
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from ..run_info import Framework
from ..utils.introspection import learning_rate_of
from ..versions import LibraryVersions
from .engine import Engine

if TYPE_CHECKING:
    from torch import Tensor
    from torch.autograd.graph import Node

TRAINER_MODULE = "transformers.trainer"
LABEL_COUNT = "num_items_in_batch"
_ASKED_BY_TRAINER = "ds_gradfix_asked_by_trainer"

# Set while an Accelerator builds its engine.
preparing: ContextVar[TrainingLoop | None] = ContextVar("ds_gradfix_preparing", default=None)


class Counts(NamedTuple):
    """The accumulation steps, from before accelerate has made up its mind."""

    by_script: int  # as given to the Accelerator; a launch config overrules it
    of_accelerator: int
    config_has_none: bool


class TrainingLoop:
    def __init__(self, accelerator: Any, trainer: Any, counts: Counts, optimizer: Any) -> None:
        # Both hold the engine, which holds this.
        self._accelerator = weakref.ref(accelerator)
        self._trainer = weakref.ref(trainer) if trainer is not None else lambda: None
        self.counts = counts
        self.optimizer = optimizer  # the script's own, which accelerate may replace
        self.initial_lrs = {learning_rate_of(group) for group in getattr(optimizer, "param_groups", ())}
        self.is_trainer = trainer is not None
        self.counted_by_trainer: Tensor | int | None = None
        self.label_count: Tensor | int | None = None  # of the whole window, where Trainer has counted
        self.label_count_tensor: Tensor | None = None  # the model gets this in place of the count
        self.label_count_version = 0
        # A loop that has replaced Trainer's may never tell accelerate where its windows end.
        self._marks_windows = trainer is None or _is_trainers_own(trainer._inner_training_loop)
        asked = self._count_without_deepspeed()
        self.facts = Framework(
            is_trainer=self.is_trainer,
            library_versions=LibraryVersions(
                *(getattr(sys.modules.get(name), "__version__", None) for name in LibraryVersions._fields)
            ),
            accumulation_steps=asked,
            own_step=self.is_trainer and self.overrides("training_step"),
            count_is_lost=counts.config_has_none and asked > 1 and (self.is_trainer or counts.of_accelerator == asked),
        )
        # 4.46.0 and 4.46.1 count the labels too, but mean accelerate to divide.
        self.averages_loss = self.is_trainer and self.facts.library_versions.meets("transformers>=4.46.2")

    @property
    def trainer(self) -> Any:
        return self._trainer()

    def _count_without_deepspeed(self) -> int:
        if self.is_trainer:
            return int(self.trainer.args.gradient_accumulation_steps)
        return self.counts.by_script if self.counts.by_script > 1 else self.counts.of_accelerator

    @property
    def accumulation_steps(self) -> int:
        """The count that the loop goes by now."""
        trainer, accelerator = self.trainer, self._accelerator()
        source = trainer.args if trainer is not None else accelerator
        return int(getattr(source, "gradient_accumulation_steps", 1))

    def restore_accumulation_steps(self) -> None:
        """Newer versions of accelerate replace the Accelerator's count with DeepSpeed's."""
        if not self.is_trainer and (accelerator := self._accelerator()) is not None:
            accelerator.gradient_accumulation_steps = self.counts.of_accelerator

    def window_ends(self, engine: Engine) -> bool | None:
        """As a micro-batch begins: whether the framework steps after it. None if that says nothing of the engine."""
        accelerator = self._accelerator()
        if accelerator is None or not (self.is_trainer or self.accumulation_steps == engine.accumulation_steps):
            return None
        self._marks_windows |= not accelerator.sync_gradients
        return bool(accelerator.sync_gradients) if self._marks_windows else None

    @property
    def has_used_accumulate(self) -> bool:
        accelerator = self._accelerator()
        return accelerator is None or accelerator.step > 0 or bool(accelerator.gradient_state.end_of_dataloader)

    @property
    def steps_taken(self) -> int | None:
        """A raw loop keeps its count to itself."""
        return None if self.trainer is None else int(self.trainer.state.global_step)

    @property
    def ranks_in_label_count(self) -> int:
        """Trainer multiplies the loss by this, since DeepSpeed takes the mean over the ranks."""
        arguments = self.trainer.args
        return int(arguments.world_size) if getattr(arguments, "average_tokens_across_devices", False) else 1

    def note_label_count(self, given: Tensor | int | None) -> None:
        """What training_step is given. A subclass may have made a number of its own from Trainer's."""
        counts_itself = hasattr(self.trainer, "_get_num_items_in_batch") and self.overrides("_get_num_items_in_batch")
        self.label_count = given if given is self.counted_by_trainer and not counts_itself else None
        self.label_count_tensor = None

    @staticmethod
    def note_computed_loss(loss: object, asked_by_trainer: bool) -> None:
        """What compute_loss has returned, to Trainer's own training_step or to a subclass's."""
        if (node := getattr(loss, "grad_fn", None)) is not None:
            node.metadata[_ASKED_BY_TRAINER] = asked_by_trainer

    @staticmethod
    def is_computed_loss(node: Node) -> bool:
        return _ASKED_BY_TRAINER in node.metadata

    @staticmethod
    def is_made_by_trainer(node: Node) -> bool:
        """Whether Trainer's own training_step has applied this operation to what compute_loss returned."""
        operands = (each for each, _ in node.next_functions if each is not None)
        return _ASKED_BY_TRAINER not in node.metadata and any(each.metadata.get(_ASKED_BY_TRAINER) for each in operands)

    @property
    def scheduler(self) -> Any:
        """The one that the framework steps, without accelerate's wrapper. None if it has none for this optimizer."""
        if self.trainer is not None:
            return getattr(self.trainer.lr_scheduler, "scheduler", self.trainer.lr_scheduler)
        prepared = (each.scheduler for each in getattr(self._accelerator(), "_schedulers", ()))
        return next((each for each in prepared if getattr(each, "optimizer", None) is self.optimizer), None)

    def overrides(self, method: str) -> bool:
        return not _is_trainers_own(getattr(self.trainer, method))


def _is_trainers_own(method: Any) -> bool:
    return getattr(method, "__module__", None) == TRAINER_MODULE
