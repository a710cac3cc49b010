"""Names what a script has asked of Trainer or accelerate, and what does not reach DeepSpeed."""

from __future__ import annotations

from ..compat.hooks import points
from ..compat.hooks.call import Call
from ..compat.hooks.points import Hooks
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Run
from ..settings import Settings
from . import lost_settings
from .base import Callback


class Handover(Callback):
    subject = "The comparison with the framework's settings"

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(adapter, run, settings)
        self._has_had_backward = False

    def inner_hooks(self) -> Hooks:
        hooks = [points.PREPARED.on(self.observing(self._compare_settings))]
        if not self._has_had_backward:
            hooks.append(points.BACKWARD.on(self.observing(self._check_first_backward)))
        return hooks if self.adapter.training_loop is not None else ()

    def _compare_settings(self, prepared: Call) -> None:
        engine, training_loop = self.adapter.engine, self.adapter.training_loop
        assert training_loop is not None
        asked, given = training_loop.facts.accumulation_steps, engine.accumulation_steps
        # Trainer refuses such a config by itself. An Accelerator that counts 1 leaves accumulating to DeepSpeed.
        if not training_loop.is_trainer and asked > 1 and {given, training_loop.accumulation_steps} != {asked}:
            self.warn(
                f"The script asks accelerate to accumulate {asked} micro-batches, but DeepSpeed accumulates {given}. "
                f"Set gradient_accumulation_steps to {asked} in DeepSpeed's config and in the launch config, "
                'or to "auto".'
            )
        for text in lost_settings.find(training_loop, engine):
            self.warn(text)

    def _check_first_backward(self, backward: Call) -> None:
        engine, training_loop = self.adapter.engine, self.adapter.training_loop
        self._has_had_backward = True
        self.renew_hooks()
        if training_loop is None or training_loop.is_trainer:
            return
        if (steps := engine.accumulation_steps) > 1 and engine.at_boundary and not training_loop.has_used_accumulate:
            self.warn(
                f"DeepSpeed is set to accumulate {steps} micro-batches, but accelerate will step it after each one, "
                "since this loop does not use accelerator.accumulate(). Put the forward and the backward inside "
                "`with accelerator.accumulate(model):`."
            )
