"""Tells an engine which Accelerator and Trainer drive it, and runs the hook points of their training loops."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..compat import waiting_updates
from ..compat.hooks import points
from ..compat.training_loop import LABEL_COUNT, STEPS_ASKED, TRAINER_MODULE, Counts, TrainingLoop, preparing
from ..utils.lazy import torch
from ..utils.shadow import around_method
from .integration import Function, Host, Integration

_KEY = "gradient_accumulation_steps"


@dataclass
class _Count:
    """An Accelerator's accumulation steps. Newer versions replace them with DeepSpeed's, whatever is prepared."""

    given: int
    own: int
    last_seen: int


_training: ContextVar[Any] = ContextVar("ds_gradfix_training", default=None)
_counts: weakref.WeakKeyDictionary[Any, _Count] = weakref.WeakKeyDictionary()
_loops: weakref.WeakKeyDictionary[Any, TrainingLoop] = weakref.WeakKeyDictionary()  # The keys are prepare()'s results.
_configs_without_count: weakref.WeakSet[Any] = weakref.WeakSet()


def engine_of(accelerator: Any) -> Any:
    """Returns the engine that accelerator.backward() steps, or None."""
    return getattr(getattr(accelerator, "deepspeed_engine_wrapped", None), "engine", None)


def trainer_of(accelerator: Any) -> Any:
    """Returns the Trainer that is training with it now, or None."""
    return trainer if getattr(trainer := _training.get(), "accelerator", None) is accelerator else None


def _note_first_count(original: Function, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    original(accelerator, *args, **kwargs)
    given = args[3] if len(args) > 3 else kwargs.get(_KEY, 1)
    given = getattr(kwargs.get("gradient_accumulation_plugin"), "num_steps", given)
    own = accelerator.gradient_accumulation_steps
    _counts[accelerator] = _Count(given if isinstance(given, int) else 1, own, own)


def _note_missing_count(original: Function, config: Any, *args: Any, **kwargs: Any) -> None:
    """accelerate later writes a 1 into such a config, which cannot be told from the user's own."""
    original(config, *args, **kwargs)
    if _KEY not in config.config and config.config.get("train_batch_size", "auto") == "auto":
        _configs_without_count.add(config)


def _update_before_scheduler(original: Function, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    if loop := _loops.get(scheduler):
        loop.take_update()
    return original(scheduler, *args, **kwargs)


def _follow_count(accelerator: Any) -> _Count:
    now = accelerator.gradient_accumulation_steps
    count = _counts.get(accelerator)
    if count is None or count.last_seen != now:  # The script has set it since.
        count = _counts[accelerator] = _Count(now, now, now)
    return count


def _make_training_loop(accelerator: Any, count: _Count, objects: tuple[Any, ...]) -> TrainingLoop:
    trainer, config = trainer_of(accelerator), accelerator.state.deepspeed_plugin.hf_ds_config
    optimizer = next((each for each in objects if isinstance(each, torch.optim.Optimizer)), None)
    counts = Counts(count.given, count.own, config in _configs_without_count)
    loop = TrainingLoop(accelerator, trainer, counts, optimizer)
    loop.clip_limit_is_auto = config.config.get("gradient_clipping") == "auto"
    return loop


def integrate_accelerator(module: Any, host: Host) -> None:
    def introduce_training_loop(original: Function, accelerator: Any, *objects: Any) -> Any:
        waiting_updates.take_all()  # The script may be done with an earlier engine.
        count = _follow_count(accelerator)
        token = preparing.set(loop := _make_training_loop(accelerator, count, objects))
        try:
            results = original(accelerator, *objects)
        finally:
            preparing.reset(token)
        for each in results:
            host.reach(points.PREPARED, each)
            if isinstance(each, (module.AcceleratedOptimizer, module.AcceleratedScheduler)):
                _loops.setdefault(each, loop)
        count.last_seen = accelerator.gradient_accumulation_steps
        return results

    @contextmanager
    def announce_micro_batch(original: Function, accelerator: Any, *models: Any) -> Iterator[Any]:
        adapter = host.adapter_of(engine := engine_of(accelerator))
        loop = adapter.training_loop if adapter else None
        if loop is None or loop.is_trainer:
            if loop is not None:
                loop.synced_before_accumulate = bool(accelerator.sync_gradients)
            with original(accelerator, *models) as value:
                yield value
            return
        with loop.micro_batch(), original(accelerator, *models) as value:
            host.reach(points.MICRO_BATCH, engine)
            yield value

    def announce_step(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Under DeepSpeed this call does nothing. Under DDP it would be an update."""
        vars(optimizer)[STEPS_ASKED] = vars(optimizer).get(STEPS_ASKED, 0) + optimizer.gradient_state.sync_gradients
        if loop := _loops.get(optimizer):
            loop.take_update()
            loop.backwards = 0
        result = original(optimizer, *args, **kwargs)
        host.reach(points.LOOP_STEP, optimizer.optimizer)
        return result

    def announce_clearing(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if optimizer.gradient_state.sync_gradients:
            host.reach(points.LOOP_ZERO_GRAD, optimizer.optimizer)
        return original(optimizer, *args, **kwargs)

    def announce_backward(original: Function, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if (adapter := host.adapter_of(wrapper.engine)) and adapter.training_loop:
            adapter.training_loop.begin_backward(kwargs.get("sync_gradients", True))
        return host.reach(points.LOOP_BACKWARD, wrapper.engine, original, wrapper, *args, **kwargs)

    host.wrap(module, "Accelerator.__init__", _note_first_count)
    host.wrap("accelerate.utils.deepspeed", "HfDeepSpeedConfig.__init__", _note_missing_count)
    host.wrap("accelerate.utils.deepspeed", "DeepSpeedOptimizerWrapper.step", announce_step)
    host.wrap("accelerate.utils.deepspeed", "DeepSpeedOptimizerWrapper.zero_grad", announce_clearing)
    host.wrap("accelerate.utils.deepspeed", "DeepSpeedEngineWrapper.backward", announce_backward)
    host.wrap(module, "AcceleratedScheduler.step", _update_before_scheduler)
    host.wrap(module, "Accelerator._prepare_deepspeed", introduce_training_loop)
    host.wrap(module, "Accelerator.accumulate", announce_micro_batch)


def integrate_trainer(module: Any, host: Host) -> None:
    def training_loop_of(trainer: Any) -> TrainingLoop | None:
        adapter = host.adapter_of(engine_of(getattr(trainer, "accelerator", None))) if host.on else None
        loop = adapter.training_loop if adapter else None
        return loop if loop and loop.trainer is trainer else None

    def announce(trainer: Any, training_step: Function, *args: Any, **kwargs: Any) -> Any:
        if not (training_loop := training_loop_of(trainer)):
            return training_step(*args, **kwargs)
        training_loop.note_label_count(args[2] if len(args) > 2 else kwargs.get(LABEL_COUNT))
        with training_loop.micro_batch():
            host.reach(points.MICRO_BATCH, engine_of(trainer.accelerator))
            loss = training_step(*args, **kwargs)
        training_loop.catch_up()
        return loss

    def note_loss(compute_loss: Function, *args: Any, **kwargs: Any) -> Any:
        loss = compute_loss(*args, **kwargs)
        TrainingLoop.note_computed_loss(loss, sys._getframe(2).f_globals.get("__name__") == TRAINER_MODULE)
        return loss

    def note_count(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        batches_and_count = original(trainer, *args, **kwargs)
        if training_loop := training_loop_of(trainer):
            training_loop.counted_by_trainer = batches_and_count[1]
        return batches_and_count

    def follow_training(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        token = _training.set(trainer)
        try:
            if not getattr(trainer, "is_deepspeed_enabled", False):
                return original(trainer, *args, **kwargs)
            # These are wrapped on the trainer's own class, because a subclass's methods need not call Trainer's.
            with (
                around_method(trainer, "training_step", functools.partial(announce, trainer)),
                around_method(trainer, "compute_loss", note_loss),
            ):
                result = original(trainer, *args, **kwargs)
        finally:
            _training.reset(token)
        host.reach(points.LOOP_END, trainer.model_wrapped)
        return result

    host.wrap(module, "Trainer.train", follow_training)
    if hasattr(module.Trainer, "get_batch_samples"):  # transformers 4.46 added it.
        host.wrap(module, "Trainer.get_batch_samples", note_count)


ACCELERATOR = Integration(
    name="accelerate-loop",
    summary="Shows the patches and the audit how an Accelerator drives its engine.",
    module="accelerate.accelerator",
    install=integrate_accelerator,
)
TRAINER = Integration(
    name="trainer-loop",
    summary="Shows the patches and the audit how Trainer drives its engine.",
    module="transformers.trainer",
    install=integrate_trainer,
)
