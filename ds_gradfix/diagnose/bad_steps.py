"""Explains skipped steps, and stops a run that does nothing else."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .. import messages
from ..compat import parallel
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call, Hooks
from ..compat.lazy import dist
from ..compat.seams import Seam
from ..errors import GradfixError
from ..facts import Run
from ..settings import Settings
from .nan_trace import NanTrace
from .watcher import Watcher, grouped

TRACED_STEPS = 200  # after the latest bad step; tracing slows a step down


class _Evidence(NamedTuple):
    rank: int
    loss_was_bad: bool | None  # None where no loss went through engine.backward
    parameters: list[str]
    place: str | None


class BadSteps(Watcher):
    def __init__(self, optimizer: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(optimizer, run, settings)
        self._losses: list[Any] = []  # references only: a healthy step never reads them
        self._trace: NanTrace | None = None
        self._steps_to_trace = 0
        self._trace_reported = False
        self._incidents = self._in_a_row = 0
        self._deepspeed_gives_up = False

    def outer_hooks(self) -> Hooks:
        return {Seam.BACKWARD: self._keep_loss, Seam.MODEL_STEP: self._after_step}

    def inner_hooks(self) -> Hooks:
        return {Seam.UPDATE_SCALE: self._before_scale_update}

    def _keep_loss(self, backward: Call, optimizer: OptimizerAdapter) -> object:
        loss = backward.argument("loss")
        if hasattr(loss, "detach") and loss.numel() == 1:
            self._losses.append(loss.detach())
        return backward.proceed()

    def _before_scale_update(self, update_scale: Call, optimizer: OptimizerAdapter) -> object:
        """On an overflow, this is the last moment at which the gradients exist."""
        if not (update_scale.first and optimizer.stepping):
            return update_scale.proceed()
        optimizer.note_culprits()
        # DeepSpeed's own error at the lowest scale names the wrong cause.
        with optimizer.without_error_at_lowest_scale() as self._deepspeed_gives_up:
            return update_scale.proceed()

    def _after_step(self, step: Call, optimizer: OptimizerAdapter) -> object:
        self._deepspeed_gives_up = False
        result = step.proceed()
        try:
            if optimizer.skipped:
                self._handle_skip()
            else:
                self._in_a_row = 0
        finally:
            self._losses.clear()
            self._age_trace()
        return result

    def _age_trace(self) -> None:
        if self._trace is not None:
            self._trace.clear()
            self._steps_to_trace -= 1
            if self._steps_to_trace < 0:
                self.detach()

    def detach(self) -> None:
        if self._trace is not None:
            self._trace.remove()
        self._trace = None

    def _start_trace(self) -> None:
        self._trace = self._trace or NanTrace(self.optimizer.engine.module)
        self._steps_to_trace = TRACED_STEPS

    def _handle_skip(self) -> None:
        optimizer, engine = self.optimizer, self.optimizer.engine
        loss_was_bad = not all(map(math.isfinite, parallel.as_floats(self._losses))) if self._losses else None
        lowest = optimizer.lowest_loss_scale
        falling = lowest is not None and optimizer.step_scale > lowest
        if falling and not parallel.on_any_rank(engine, bool(loss_was_bad)):
            if optimizer.loss_scale == lowest:
                self._start_trace()  # the next overflow cannot be put down to the scale
            return

        self._incidents += 1
        self._in_a_row += 1
        limit = self.settings.max_skipped_steps
        stop = limit > 0 and (self._in_a_row >= limit or self._deepspeed_gives_up)
        first_trace = self._trace is not None and not self._trace_reported
        # Reports thin out: the 1st, 2nd, 4th, 8th, ...
        if stop or first_trace or self._incidents & (self._incidents - 1) == 0:
            self._trace_reported = self._trace is not None
            diagnosis = self._diagnose(loss_was_bad)
            if lowest is not None and not falling:
                diagnosis += f" The loss scale is at its minimum of {lowest:g}, so it is not the cause."
            if stop:
                count = f"{self._in_a_row} steps in a row were" if self._in_a_row > 1 else "it was"
                raise GradfixError(
                    f"Training stops at step {engine.global_steps}: {count} skipped. {diagnosis} "
                    "The weights are intact. To carry on regardless, set max_skipped_steps=0."
                )
            messages.warn(
                f"Step {engine.global_steps} was skipped on all ranks ({engine.skipped_steps} so far). {diagnosis}"
            )
        self._start_trace()

    def _diagnose(self, loss_was_bad: bool | None) -> str:
        """The same text on every rank."""
        names = self.names()
        culprits = [names[param] for param in self.optimizer.culprits if param in names]
        own = _Evidence(dist.get_rank(), loss_was_bad, culprits, self._trace.first_bad_place() if self._trace else None)
        evidence = sorted(parallel.gather_everywhere(self.optimizer.engine, own))
        parts = []
        if parameters := dict.fromkeys(name for each in evidence for name in each.parameters):
            parts.append(f"The gradient is NaN, inf or too large to square in {grouped(parameters)}.")
        if bad_loss := [each.rank for each in evidence if each.loss_was_bad]:
            parts.append(
                f"The loss was already non-finite on {messages.name_ranks(bad_loss)}: check the batch and the forward."
            )
        elif any(each.loss_was_bad is not None for each in evidence):
            parts.append("The loss was finite on every rank, so it arose in the backward.")
        # A forward explains a later pipeline stage's bad input, and any bad backward.
        places = sorted((each for each in evidence if each.place), key=lambda each: "backward" in (each.place or ""))
        if places:
            # Gradients flow from the last stage to the first.
            first = places[-1] if self.run.pipeline and "backward" in (places[0].place or "") else places[0]
            ranks = messages.name_ranks([each.rank for each in places if each.place == first.place])
            parts.append(f"It first appeared on {ranks}, in {first.place}.")
        elif self._trace is not None:
            parts.append("No module produced it: look at the loss function, gradient hooks and the reduction's dtype.")
        else:
            parts.append(f"If it recurs within {TRACED_STEPS} steps, the module that produces it will be named.")
        return " ".join(parts)
