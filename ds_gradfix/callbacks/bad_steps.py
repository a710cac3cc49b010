"""Explains skipped steps, and stops a run that does nothing else."""

from __future__ import annotations

import math
import socket
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from .. import messages
from ..compat import parallel
from ..compat.hooks import Hooks, points
from ..compat.hooks.calls import ScaleUpdate
from ..compat.optimizers.adapter import OptimizerAdapter
from ..errors import GradfixError
from ..run_info import Run
from ..settings import Settings
from ..step import Incident, Listener, Phase, Step
from ..terminal import NEXT_LINE
from ..utils.naming import grouped
from ..utils.tensors import as_floats, sum_of_squares
from ..utils.types import Tensor
from .base import is_worth_reporting
from .capture import capture
from .forwards import StepForwards
from .incident import unknown
from .journal_recorder import JournalRecorder
from .losses import StepLosses, largest_loss, name_bad_micro_batches
from .nan_trace import NanTrace
from .probe import ProbingCallback
from .second_run import SecondRun

TRACED_STEPS = 200  # Tracing slows a step down, so it ends this long after the latest bad step.
_QUIET_STEPS = 100  # So long after the last explanation, a bad step always gets one.
_FIRST_STEPS = 3
_UNKNOWN_CAUSE = "The cause is unknown."


class _Evidence(NamedTuple):
    rank: int
    losses: list[float]
    parameters: list[str]
    place: str | None
    traced: bool
    host: str


def _explain_hidden_bad_loss(step: Step, losses: Mapping[int, list[float]]) -> str:
    gradient = "is 0" if step.scaled_norm == 0 else "is finite"
    return (
        f"In step {step.number} the loss is NaN or inf on {name_bad_micro_batches(losses)}, "
        f"while the gradient {gradient}.\n"
        "  Most likely every label of a batch is masked, as when the length limit cuts off the whole answer.\n"
        "  Such a batch teaches nothing, and Trainer hides its loss or logs 0."
    )


def _name_parameters(evidence: list[_Evidence]) -> str:
    names = dict.fromkeys(name for each in evidence for name in each.parameters)
    return f"The gradient is NaN, inf or too large to square in {grouped(names)}." if names else ""


class BadSteps(ProbingCallback):
    """Explains steps that are skipped for a NaN or inf gradient, and raises after `max_skipped_steps` in a row.

    Such a skip is an incident, unless a falling fp16 loss scale explains it. The step is then run again. If that gives
    no verdict, the model is traced for a while, so that the next incident can name a module. A step that one replica
    takes alone is counted apart.
    """

    subject = "The diagnosis of skipped steps"
    probe: NanTrace | None

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(adapter, run, settings)
        self._culprits: list[Tensor] = []  # In a bad step, these parameters have a bad gradient on this rank.
        self._steps_to_trace = -1
        self._trace_reported = self._loss_reported = False
        self._loss_reported_everywhere = False
        self._incidents = self._in_a_row = self._last_explained = 0
        self._needs_trace = False
        self._local_incidents = self._local_in_a_row = 0
        self._deepspeed_gives_up = False

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.VERDICT: self._after_verdict, Phase.RECORDED: self._after_step}

    def inner_hooks(self) -> Hooks:
        return [points.UPDATE_SCALE.on(self._around_scale_update)]

    def _after_verdict(self, step: Step) -> None:
        self._deepspeed_gives_up, self._culprits = False, []
        is_ordinary = self._scale_can_fall(step) and self._steps_to_trace < 0
        if step.skipped and step.norm_is_bad and not is_ordinary:
            self.run_local(self._note_culprits, step)

    def _scale_can_fall(self, step: Step) -> bool:
        """If so, the loss scale may be the cause of an overflow."""
        lowest = self.adapter.lowest_loss_scale
        return lowest is not None and step.loss_scale > lowest

    def _note_culprits(self, step: Step) -> None:
        gradients = step.gradients()
        squares = as_floats([sum_of_squares([each.values.detach()]) for each in gradients])
        self._culprits = [each.param for each, square in zip(gradients, squares) if not math.isfinite(square)]

    def _around_scale_update(self, update_scale: ScaleUpdate, adapter: OptimizerAdapter) -> object:
        if not (update_scale.overflow and adapter.step.under_way and adapter.has_rules):
            return update_scale.proceed()
        # DeepSpeed's own error at the lowest scale names the wrong cause.
        with adapter.without_error_at_lowest_scale() as self._deepspeed_gives_up:
            return update_scale.proceed()

    def _after_step(self, step: Step) -> None:
        if not step.shared_number:
            return self._after_local_step(step)
        try:
            if step.skipped and step.norm_is_bad:
                self._count_skip(step)
            else:
                self._in_a_row = 0
                self._look_for_hidden_bad_loss(step)
        finally:
            if self._steps_to_trace >= 0:
                self._steps_to_trace -= 1
                self.run_local(self._renew_trace)

    def _after_local_step(self, step: Step) -> None:
        """This must touch no count by which the ranks decide on a collective."""
        if not (step.skipped and step.norm_is_bad):
            self._local_in_a_row = 0
            return
        if self._scale_can_fall(step):
            return
        self._local_in_a_row += 1
        self._local_incidents += 1
        stop = self._has_to_stop(self._local_in_a_row)
        if stop or is_worth_reporting(self._local_incidents):
            diagnosis = self.run_local(lambda: self._explain([self._own_evidence()])) or _UNKNOWN_CAUSE
            if stop:
                raise self._error(self._local_in_a_row, diagnosis)
            self.warn_from_here(f"Step {step.number} was skipped on rank {parallel.own_rank()}.\n  {diagnosis}")

    def _has_to_stop(self, in_a_row: int) -> bool:
        """With skipping disabled, the run goes on or stops as stock's does."""
        limit = self.settings.max_skipped_steps
        return self.adapter.has_rules and limit > 0 and (in_a_row >= limit or self._deepspeed_gives_up)

    def _error(self, in_a_row: int, diagnosis: str) -> GradfixError:
        count = f"{in_a_row} steps in a row were" if in_a_row > 1 else "it was"
        return GradfixError(
            f"Training stops at step {self.adapter.steps_taken}: {count} skipped.\n  {diagnosis}\n"
            "  The weights are intact. To carry on regardless, set max_skipped_steps=0."
        )

    def _renew_trace(self) -> None:
        if self._steps_to_trace < 0:
            self.detach()
        elif self.probe is None:
            self.probe = NanTrace(self.adapter.engine.model, self.run_local, self.run.pipeline)
            self.probe.attach()
            self.renew_hooks()
        else:
            self.probe.clear()

    def _losses(self) -> list[float]:
        return self.sibling(StepLosses).read()

    def _loss_was_bad(self) -> bool:
        return not all(map(math.isfinite, self._losses()))

    def _look_for_hidden_bad_loss(self, step: Step) -> None:
        """A loss may be NaN while its gradient is finite. Reading it waits for the device, so that is done only for a
        gradient of 0, in the first steps, or where Trainer has just waited."""
        loop = self.adapter.training_loop
        if self._loss_reported_everywhere:
            return
        if step.scaled_norm == 0:
            if losses := self.run_collective(self._losses_if_any_is_bad):
                self._loss_reported_everywhere = True
                self.warn(_explain_hidden_bad_loss(step, losses))
        elif (step.number <= _FIRST_STEPS or (loop and loop.is_trainer)) and not self._loss_reported:
            self._loss_reported = bool(self.run_local(self._loss_was_bad))
            if self._loss_reported:
                self.warn_from_here(_explain_hidden_bad_loss(step, {parallel.own_rank(): self._losses()}))

    def _losses_if_any_is_bad(self) -> dict[int, list[float]]:
        own = (parallel.own_rank(), self._losses())
        is_bad = self.exchange(parallel.on_any_rank, self._loss_was_bad())
        return dict(self.exchange(parallel.gather_everywhere, own)) if is_bad else {}

    def _count_skip(self, step: Step) -> None:
        """A run that skips every step stops, whether or not it can be explained."""
        adapter = self.adapter
        lowest, falling = adapter.lowest_loss_scale, self._scale_can_fall(step)
        if falling and not self.holds_on_any_rank(self._loss_was_bad):
            if adapter.loss_scale == lowest and self.sibling(StepForwards).obstacle:
                self._steps_to_trace = TRACED_STEPS  # The next overflow cannot be due to the scale.
            return

        self._incidents += 1
        self._in_a_row += 1
        stop = self._has_to_stop(self._in_a_row)
        tracing = self._steps_to_trace >= 0
        is_due = is_worth_reporting(self._incidents) or step.shared_number - self._last_explained >= _QUIET_STEPS
        adapter.history.incident = unknown(step.number, "so many steps are bad that not each is run again")
        if stop or is_due or (tracing and not self._trace_reported):
            self._trace_reported, self._last_explained = tracing, step.shared_number
            incident = self.run_collective(lambda: self._diagnose(step))
            adapter.history.incident = incident = incident or Incident(step.number, "unknown", text=_UNKNOWN_CAUSE)
            self._needs_trace, diagnosis = incident.verdict == "unknown", incident.text
            if JournalRecorder.is_wanted(self.settings):
                (journal := self.sibling(JournalRecorder)).run_local(journal.write_incident, incident)
            if lowest is not None and not falling:
                diagnosis += f"\n  The loss scale is at its minimum of {lowest:g}, so it is not the cause."
            if stop:
                raise self._error(self._in_a_row, diagnosis)
            self.warn(
                f"Step {adapter.steps_taken} was skipped on all ranks ({adapter.steps_skipped} so far).\n  {diagnosis}"
            )
        if self._needs_trace:
            self._steps_to_trace = TRACED_STEPS

    def _diagnose(self, step: Step) -> Incident:
        """Returns the same on every rank."""
        evidence = sorted(self.exchange(parallel.gather_everywhere, self._own_evidence()))
        losses, obstacle = {each.rank: each.losses for each in evidence}, self.sibling(StepForwards).obstacle
        incident = unknown(step.number, obstacle) if obstacle else SecondRun(self).explain(step.number, losses)
        details = self._explain(evidence) if incident.verdict == "unknown" else _name_parameters(evidence)
        if incident.verdict == "unknown" and name_bad_micro_batches(losses):
            rank, micro_batch = largest_loss(losses)
            host = next(each.host for each in evidence if each.rank == rank)
            incident = replace(incident, rank=rank, host=host, micro_batch=micro_batch)
        incident = replace(incident, text=NEXT_LINE.join(filter(None, [incident.text, details])))
        return replace(incident, text=NEXT_LINE.join(filter(None, [incident.text, capture(self, incident)])))

    def _own_evidence(self) -> _Evidence:
        names, trace = self.names(), self.probe
        culprits = [names[param] for param in self._culprits if param in names]
        traced = trace is not None and trace.forwards > 0
        place = trace.first_bad_place() if trace is not None and traced else None
        return _Evidence(parallel.own_rank(), self._losses(), culprits, place, traced, socket.gethostname())

    def _explain(self, evidence: list[_Evidence]) -> str:
        losses = {each.rank: each.losses for each in evidence}
        facts = []
        if where := name_bad_micro_batches(losses):
            facts.append(f"The loss was already non-finite on {where}: check the batch and the forward.")
        elif any(losses.values()):
            facts.append("The loss was finite on every rank, so the NaN or inf arose in the backward.")
        if parameters := _name_parameters(evidence):
            facts.append(parameters)
        # A bad forward comes first, since it explains a later pipeline stage's bad input, and any bad backward.
        places = sorted((each for each in evidence if each.place), key=lambda each: "backward" in (each.place or ""))
        if places:
            # Gradients flow from the last stage to the first.
            first = places[-1] if self.run.pipeline and "backward" in (places[0].place or "") else places[0]
            ranks = messages.name_ranks([each.rank for each in places if each.place == first.place])
            facts.insert(0, f"It first appeared on {ranks}, in {first.place}.")
        elif all(each.traced for each in evidence):
            facts.append("No module produced it: look at the loss function, gradient hooks and the reduction's dtype.")
        elif self.probe is not None:
            facts.append("To have the module named, run the model uncompiled, and call it through the engine.")
        elif self.adapter.ranks_are_together:
            facts.append(f"If it recurs within {TRACED_STEPS} steps, the module that produces it will be named.")
        return "\n  ".join(facts)
