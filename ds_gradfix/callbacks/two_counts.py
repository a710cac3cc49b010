"""Stops an accelerate loop that counts its micro-batches otherwise than DeepSpeed does."""

from __future__ import annotations

from collections.abc import Mapping

from ..compat.hooks import Call, Hooks, points
from ..compat.optimizers.adapter import OptimizerAdapter
from ..run_info import Feature
from ..step import Listener, Phase, Step
from .base import Callback

_SEVERAL_UPDATES = (
    "The script calls optimizer.step() once where accelerator.backward() has made {count} updates. Put the backwards "
    "of one step into one accumulate() block, or set gradient_accumulation_steps to their number."
)


class TwoCounts(Callback):
    subject = "The check of the script's accumulation"
    _updates = 0  # accelerator.backward() has made these since the last optimizer.step().
    _had_several_updates = False

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.VERDICT: self._see_verdict}

    def outer_hooks(self) -> Hooks:
        hooks = [points.LOOP_STEP.on(self._count_updates)]
        if self.adapter.training_loop and not self.adapter.training_loop.has_had_backward:
            hooks.append(points.BACKWARD.on(self.observing(self._compare_counts)))
        return hooks

    def _compare_counts(self, backward: Call) -> None:
        engine, loop = self.adapter.engine, self.adapter.training_loop
        if loop and loop.has_had_backward:
            if loop.loses_count(engine):
                engine.features.add(Feature.TWO_COUNTS)
            self.renew_hooks()

    def _count_updates(self, step: Call, adapter: OptimizerAdapter) -> object:
        """It must happen twice in a row, since a right script may leave the call out in a warm-up, or now and then."""
        count, self._updates = self._updates, 0
        if count > 1 and self._had_several_updates:
            self.stop_now("two-counts", _SEVERAL_UPDATES.format(count=count))
        if count:
            self._had_several_updates = count > 1
        return step.proceed()

    def _see_verdict(self, step: Step) -> None:
        if step.skipped or step.norm_is_bad:
            return
        loop = self.adapter.training_loop
        if loop and loop.backwards and not loop.is_trainer:
            self._updates += 1
