"""Finds settings that a script has given to Trainer or accelerate, and that do not reach DeepSpeed."""

from __future__ import annotations

from collections.abc import Iterator

from ..compat.engine import Engine
from ..compat.hooks import Call, Hooks, points
from ..compat.training_loop import TrainingLoop
from ..interrupts import reraise_if_from_script
from ..patches.table.trainer import SAME_SHAPE
from ..terminal import inert
from ..utils.introspection import algorithm_of, decouples_decay
from ..utils.types import Optimizer
from ._trainer_overrides import lost_optimizer, lost_schedule
from .base import Callback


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
        for section, find_lost in (("optimizer", lost_optimizer), ("scheduler", lost_schedule)):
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
