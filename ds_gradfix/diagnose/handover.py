"""Names what a script has asked of Trainer or accelerate, and what does not reach DeepSpeed."""

from __future__ import annotations

from ..compat import seams
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call
from ..compat.seams import Hooks
from ..facts import Run
from ..settings import Settings
from . import lost_settings
from .watcher import Watcher


class Handover(Watcher):
    subject = "The comparison with the framework's settings"

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(adapter, run, settings)
        self._has_had_backward = False

    def inner_hooks(self) -> Hooks:
        hooks = [seams.PREPARED.on(self.observing(self._compare_settings))]
        if not self._has_had_backward:
            hooks.append(seams.BACKWARD.on(self.observing(self._check_first_backward)))
        return hooks if self.adapter.driver is not None else ()

    def _compare_settings(self, prepared: Call) -> None:
        engine, driver = self.adapter.engine, self.adapter.driver
        assert driver is not None
        asked, given = driver.facts.accumulation_steps, engine.accumulation_steps
        # Trainer refuses such a config by itself. An Accelerator that counts 1 leaves accumulating to DeepSpeed.
        if not driver.is_trainer and asked > 1 and {given, driver.accumulation_steps} != {asked}:
            self.warn(
                f"The script asks accelerate to accumulate {asked} micro-batches, but DeepSpeed accumulates {given}. "
                f"Set gradient_accumulation_steps to {asked} in DeepSpeed's config and in the launch config, "
                'or to "auto".'
            )
        for text in lost_settings.find(driver, engine):
            self.warn(text)

    def _check_first_backward(self, backward: Call) -> None:
        engine, driver = self.adapter.engine, self.adapter.driver
        self._has_had_backward = True
        self.renew_hooks()
        if driver is None or driver.is_trainer:
            return
        if (steps := engine.accumulation_steps) > 1 and engine.at_boundary and not driver.has_used_accumulate:
            self.warn(
                f"DeepSpeed is set to accumulate {steps} micro-batches, but accelerate will step it after each one, "
                "since this loop does not use accelerator.accumulate(). Put the forward and the backward inside "
                "`with accelerator.accumulate(model):`."
            )
