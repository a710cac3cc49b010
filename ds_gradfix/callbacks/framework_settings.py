"""Finds settings that a script has given to Trainer or accelerate, and that do not reach DeepSpeed."""

from __future__ import annotations

import copy
import itertools
import math
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..compat.engine import Engine
from ..compat.hooks import Call, Hooks, points
from ..compat.schedules import planned_rate
from ..compat.training_loop import TRAINER_MODULE, TrainingLoop
from ..interrupts import reraise_if_from_script
from ..patches.table.trainer import SAME_SHAPE
from ..terminal import inert
from ..utils.introspection import algorithm_of, decouples_decay, learning_rate_of
from ..utils.lazy import torch
from ..utils.types import Optimizer
from .base import Callback

_MOST_STEPS = 20_000  # A schedule is followed this far.
_SAME_CURVE = 0.05  # Two schedules count as one if they stay within this share of the learning rate.


class FrameworkSettings(Callback):
    """Looks once after `accelerator.prepare()`, and once in the first micro-batch."""

    subject = "The comparison with the framework's settings"
    _has_had_backward = False

    def inner_hooks(self) -> Hooks:
        hooks = [points.PREPARED.on(self.observing(self._compare_settings))]
        if not self._has_had_backward:
            hooks.append(points.BACKWARD.on(self.observing(self._check_first_backward)))
            hooks.append(points.MICRO_BATCH.on(self.observing(self._try_overrides)))
        return hooks if self.adapter.training_loop is not None else ()

    def _compare_settings(self, prepared: Call) -> None:
        engine, loop = self.adapter.engine, self.adapter.training_loop
        assert loop is not None
        asked, given = loop.facts.accumulation_steps, engine.accumulation_steps
        # Where the config names another count, the run is stopped at its first backward.
        if not loop.is_trainer and loop.facts.count_is_lost and {given, loop.accumulation_steps} != {asked}:
            self.warn(
                f"The script asks accelerate to accumulate {asked} micro-batches, but DeepSpeed accumulates {given}. "
                f"Set gradient_accumulation_steps to {asked} in DeepSpeed's config and in the launch config, "
                'or to "auto".'
            )
        for section, lost_in in (("optimizer", _lost_in_optimizer), ("scheduler", _lost_in_scheduler)):
            if loop.is_trainer and engine.section(section) and (lost := list(lost_in(loop, engine))):
                self.warn(
                    f"The \"{section}\" section of DeepSpeed's config replaces Trainer's {section}, so this is lost: "
                    f"{'; '.join(lost)}. Delete that section to use Trainer's."
                )
        if loop.optimizer is not None and (change := _change_of_algorithm(loop.optimizer, engine.user_optimizer)):
            cause = (
                f"For optimizer offload, accelerate has replaced {type(loop.optimizer).__name__} with "
                f"{type(engine.user_optimizer).__name__}, {change}. "
                'To keep yours, set "zero_force_ds_cpu_optimizer": false.'
            )
            engine.stop_or_warn("offload-optimizer", cause, self.settings)

    def _try_overrides(self, micro_batch: Call) -> None:
        """It runs code of the script's that stock never calls, so it does that only where the run may be stopped."""
        engine, loop = self.adapter.engine, self.adapter.training_loop
        for section, find_lost in (("optimizer", _lost_optimizer), ("scheduler", _lost_schedule)):
            name, method = f"trainer-{section}", f"create_{section}"
            if not (loop and loop.is_trainer and engine.section(section) and loop.overrides(method)):
                continue
            replaced = f'The "{section}" section of DeepSpeed\'s config replaces {type(loop.trainer).__name__}.{method}'
            remedy, lost = "Delete that section to use that method.", None
            if not (self.settings.observe or name in self.settings.disable):
                try:
                    lost = find_lost(loop.trainer, engine)
                except Exception as error:  # The method may count on things that this run lacks.
                    reraise_if_from_script(error)
            if lost:
                engine.stop(name, f"{replaced}, so {lost} is lost. {remedy}", self.settings)
            elif lost is None:
                would_stop = " Without observe, the plugin stops a run that loses any." if self.settings.observe else ""
                self.warn(f"{replaced}, so any settings of its own are lost. {remedy}{would_stop}")

    def _check_first_backward(self, backward: Call) -> None:
        engine, loop = self.adapter.engine, self.adapter.training_loop
        self._has_had_backward = True
        self.renew_hooks()
        if loop is None or loop.is_trainer:
            return
        if (steps := engine.accumulation_steps) > 1 and engine.at_boundary and not loop.has_used_accumulate:
            self.warn(
                f"DeepSpeed is set to accumulate {steps} micro-batches, but accelerate will step it after each one, "
                "since this loop does not use accelerator.accumulate(). Put the forward and the backward inside "
                "`with accelerator.accumulate(model):`, or let accelerate-count repair it."
            )


def _lost_in_optimizer(loop: TrainingLoop, engine: Engine) -> Iterator[str]:
    trainer = loop.trainer
    if any(group.get("weight_decay") for group in engine.user_optimizer.param_groups):
        decaying = set(trainer.get_decay_parameter_names(engine.model))
        trainable = (name for name, param in engine.model.named_parameters() if param.requires_grad)
        if spared := [name for name in trainable if name not in decaying]:
            yield f"the exemption from weight decay of {len(spared)} biases and norms, such as {inert(spared[0])}"


def _lost_in_scheduler(loop: TrainingLoop, engine: Engine) -> Iterator[str]:
    trainer, section = loop.trainer, engine.section("scheduler")
    kind, values = section.get("type"), section.get("params", {})
    warms_up = trainer.args.warmup_steps or getattr(trainer.args, "warmup_ratio", 0)
    if kind in SAME_SHAPE and warms_up and values.get("warmup_type") != "linear":
        yield 'the linear warm-up, as DeepSpeed\'s is logarithmic without "warmup_type": "linear"'


def _change_of_algorithm(given: Optimizer, used: Optimizer) -> str | None:
    if given is used:
        return None
    name = algorithm_of(given)
    if not any(rule in name and rule in type(used).__name__.lower() for rule in ("adam", "adagrad", "lion")):
        return "which is another algorithm"
    if name.startswith(("adamax", "nadam", "radam")) or any(group.get("amsgrad") for group in given.param_groups):
        return "which is plain Adam"
    decoupled = decouples_decay(given)
    decays = any(group.get("weight_decay") for group in given.param_groups)
    if decays and bool(getattr(used, "adam_w_mode", decoupled)) != decoupled:
        return f"which {'adds weight decay to the gradient' if decoupled else 'decouples the weight decay'}"
    return None


@contextmanager
def _on_trial(trainer: Any) -> Iterator[None]:
    """Lets the method build anew, and puts back what it has set on the Trainer, frozen or drawn."""
    before, trainable = dict(vars(trainer)), {param: param.requires_grad for param in trainer.model.parameters()}
    trainer.optimizer = trainer.lr_scheduler = None
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        vars(trainer).clear()
        vars(trainer).update(before)
        for param, flag in trainable.items():
            param.requires_grad_(flag)


def _own_and_usual(trainer: Any, method: str) -> list[Any]:
    """Many overrides only call Trainer's, so a result is lost only if it differs from Trainer's and the config's."""
    return [getattr(trainer, method), getattr(sys.modules[TRAINER_MODULE].Trainer, method).__get__(trainer)]


def _lost_optimizer(trainer: Any, engine: Engine) -> str:
    """Returns what the run lacks of the override's optimizer, or "". Weight decay is left to a warning."""
    built = []
    for create in _own_and_usual(trainer, "create_optimizer"):
        with _on_trial(trainer):
            optimizer = create() or trainer.optimizer
            groups = [({"lr": it.get("initial_lr", it.get("lr"))}, it["params"]) for it in optimizer.param_groups]
            rates = {id(it): learning_rate_of(group) for group, params in groups for it in params if it.requires_grad}
            built.append((optimizer, rates))
    ((own, rates), (usual, usual_rates)), given = built, engine.user_optimizer
    kinds = [re.sub(r".*?(muon|adam|adagrad|lion|lamb).*", r"\1", algorithm_of(it)) for it in (own, usual, given)]
    if kinds[0] != kinds[2] and (kinds[0] != kinds[1] or getattr(trainer, "optimizer_cls_and_kwargs", None)):
        return f"its {inert(type(own).__name__)}"
    if rates.keys() != usual_rates.keys():
        return "its choice of the parameters to train"
    for name, param in engine.model.named_parameters():
        if id(param) in rates:
            others = (usual_rates[id(param)], *engine.initial_lrs())
            if not any(math.isclose(rates[id(param)], other, rel_tol=1e-3) for other in others):
                return f"its learning rate of {rates[id(param)]:g} for {inert(name)}"
    return ""


def _lost_schedule(trainer: Any, engine: Engine) -> str:
    """Returns where the run leaves the override's schedule, or "". The warm-up's shape is left to a warning."""
    total, peak = trainer.state.max_steps, trainer.args.learning_rate
    curves: list[list[float]] = []
    for create in _own_and_usual(trainer, "create_scheduler"):
        with _on_trial(trainer):
            trainer.args = copy.copy(trainer.args)
            trainer.optimizer = optimizer = torch.optim.SGD([torch.zeros(1)], peak)
            scheduler = create(num_training_steps=total, optimizer=optimizer) or trainer.lr_scheduler
            curves.append([])
            for _ in range(min(total, _MOST_STEPS)):
                curves[-1].append(learning_rate_of(optimizer.param_groups[0]))
                scheduler.step()
    own, usual = curves
    # DeepSpeed's schedules lag a step behind torch's, so the neighbouring steps count too.
    for step in range(max(trainer.args.get_warmup_steps(total), own.index(max(own))) + 2, len(own)):
        planned = (planned_rate(engine.scheduler, each) for each in (step - 2, step - 1, step))
        if all(abs(own[step] - other) > _SAME_CURVE * peak for other in itertools.chain([usual[step]], planned)):
            return f"its learning rate of {own[step]:.3g} in step {step + 1}"
    return ""
