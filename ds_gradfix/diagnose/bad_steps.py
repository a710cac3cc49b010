"""Explains skipped steps, and stops a run that does nothing else."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

from .. import messages
from ..compat import parallel
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call, Hooks
from ..compat.lazy import dist
from ..compat.seams import Seam
from ..compat.tensors import as_floats, sum_of_squares
from ..errors import GradfixError
from ..facts import Run
from ..settings import Settings
from .naming import grouped
from .nan_trace import NanTrace
from .probe import ProbingWatcher

TRACED_STEPS = 200  # after the latest bad step; tracing slows a step down
_LOSSES_KEPT = 4096  # a script may call backward without ever stepping


class _Evidence(NamedTuple):
    rank: int
    loss_was_bad: bool | None  # None where no loss went through engine.backward
    parameters: list[str]
    place: str | None
    traced: bool


class BadSteps(ProbingWatcher):
    subject = "The diagnosis of skipped steps"
    probe: NanTrace | None

    def __init__(self, optimizer: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(optimizer, run, settings)
        self._losses: deque[Any] = deque(maxlen=_LOSSES_KEPT)  # references only: a healthy step never reads them
        self._culprits: list[Any] = []  # on a bad step, the parameters whose gradient is bad on this rank
        self._steps_to_trace = -1
        self._trace_reported = False
        self._incidents = self._in_a_row = 0
        self._deepspeed_gives_up = False
        optimizer.note_culprits = lambda: self.attempt(self._note_culprits)

    def outer_hooks(self) -> Hooks:
        return {
            Seam.FORWARD: self.around_forward,
            Seam.BACKWARD: self.observing(self._keep_loss),
            Seam.MODEL_STEP: self._around_step,
        }

    def inner_hooks(self) -> Hooks:
        return {Seam.UPDATE_SCALE: self._around_scale_update}

    def _keep_loss(self, backward: Call) -> None:
        loss = backward.argument("loss")
        if hasattr(loss, "detach") and loss.numel() == 1:
            self._losses.append(loss.detach())

    def _note_culprits(self) -> None:
        pending = self.optimizer.pending_gradients()
        squares = as_floats([sum_of_squares([gradient.detach()]) for _, gradient in pending])
        self._culprits = [param for (param, _), square in zip(pending, squares) if not math.isfinite(square)]

    def _around_scale_update(self, update_scale: Call, optimizer: OptimizerAdapter) -> object:
        """On an overflow, this is the last moment at which the gradients exist."""
        if not (update_scale.first and optimizer.stepping):
            return update_scale.proceed()
        optimizer.note_culprits()
        # DeepSpeed's own error at the lowest scale names the wrong cause.
        with optimizer.without_error_at_lowest_scale() as self._deepspeed_gives_up:
            return update_scale.proceed()

    def _around_step(self, step: Call, optimizer: OptimizerAdapter) -> object:
        self._deepspeed_gives_up, self._culprits = False, []
        result = step.proceed()
        try:
            if optimizer.skipped:
                self._count_skip()
            else:
                self._in_a_row = 0
        finally:
            self._losses.clear()
            if self._steps_to_trace >= 0:
                self._steps_to_trace -= 1
                self.attempt(self._renew_trace)
        return result

    def _renew_trace(self) -> None:
        if self._steps_to_trace < 0:
            self.detach()
        elif self.probe is None:
            self.probe = NanTrace(self.optimizer.engine.module, self.attempt)
            self.probe.attach()
        else:
            self.probe.clear()

    def _loss_was_bad(self) -> bool | None:
        return not all(map(math.isfinite, as_floats(list(self._losses)))) if self._losses else None

    def _any_loss_was_bad(self) -> bool:
        return self.exchange(parallel.on_any_rank, bool(self._loss_was_bad()))

    def _count_skip(self) -> None:
        """A dead run stops whether or not it can be explained."""
        optimizer, engine = self.optimizer, self.optimizer.engine
        lowest = optimizer.lowest_loss_scale
        falling = lowest is not None and optimizer.step_scale > lowest
        if falling and not self.meet(self._any_loss_was_bad):
            if optimizer.loss_scale == lowest:
                self._steps_to_trace = TRACED_STEPS  # the next overflow cannot be put down to the scale
            return

        self._incidents += 1
        self._in_a_row += 1
        limit = self.settings.max_skipped_steps
        stop = limit > 0 and (self._in_a_row >= limit or self._deepspeed_gives_up)
        tracing = self._steps_to_trace >= 0
        # Reports thin out: the 1st, 2nd, 4th, 8th, ...
        if stop or (tracing and not self._trace_reported) or self._incidents & (self._incidents - 1) == 0:
            self._trace_reported = tracing
            diagnosis = self.meet(self._diagnose) or "The cause could not be looked for."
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
        self._steps_to_trace = TRACED_STEPS

    def _diagnose(self) -> str:
        """The same text on every rank."""
        names, trace = self.names(), self.probe
        culprits = [names[param] for param in self._culprits if param in names]
        traced = trace is not None and trace.forwards > 0
        place = trace.first_bad_place() if trace is not None and traced else None
        own = _Evidence(dist.get_rank(), self._loss_was_bad(), culprits, place, traced)
        evidence = sorted(self.exchange(parallel.gather_everywhere, own))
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
        elif all(each.traced for each in evidence):
            parts.append("No module produced it: look at the loss function, gradient hooks and the reduction's dtype.")
        elif trace is not None:
            parts.append("To have the module named, run the model uncompiled, and call it through the engine.")
        else:
            parts.append(f"If it recurs within {TRACED_STEPS} steps, the module that produces it will be named.")
        return " ".join(parts)
