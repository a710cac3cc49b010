"""Keeps the same journal for a run without DeepSpeed, in which every rank holds the whole model and its gradient."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .. import messages
from ..audit.schedule import Schedule
from ..compat.optimizers.adapter import MasterSlice
from ..fingerprint.parameter_stats import FINGERPRINTS, KINDS, SQUARES, ParameterStats, plain_name
from ..fingerprint.sketch import can_read
from ..interrupts import reraise_if_scripts
from ..journal.describing import largest_rate
from ..journal.origin import Origin
from ..journal.writer import Writer
from ..settings import Settings
from ..step import Gradient, StepRecord
from ..step.recent import RecentNorms, is_extreme
from ..step.step import CLIP_EPSILON
from ..terminal import inert
from ..utils.tensors import as_floats
from .ddp_inputs import Inputs

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

Result = TypeVar("Result")


class Clipping(NamedTuple):
    params: Sequence[Tensor]
    norm: Tensor | None  # before clipping; None unless it is the 2-norm
    limit: float


@dataclass
class _Seen:
    """Of the step under way. What the optimizer's own step has not shown stays unknown."""

    clipping: Clipping | None = None
    norms: tuple[float | None, float | None] = (None, None)  # before and after clipping
    rate: float | None = None
    found_inf: bool = False
    stats: ParameterStats | None = None
    inputs: list[float] | None = None


class PlainRecorder:
    """Of one model. It holds no reference to that, which is the key under which it is kept."""

    def __init__(self, settings: Settings) -> None:
        self.steps_taken, self.writer = 0, Writer(settings)
        self.is_started = False
        self._settings, self._schedule, self._recent = settings, Schedule(settings.audit_every), RecentNorms()
        self._inputs: Inputs | None = None
        self._seen, self._has_failed = _Seen(), False

    def run_local(self, work: Callable[..., Result], *args: Any) -> Result | None:
        """All work runs through here. None if it fails, or if something has failed before."""
        return None if self._has_failed else self._guarded(work, *args)

    def _guarded(self, work: Callable[..., Result], *args: Any) -> Result | None:
        try:
            return work(*args)
        except Exception as error:
            reraise_if_scripts(error)
            if not self._has_failed:
                cause = inert(f"{type(error).__name__}: {error}"[:200])
                messages.say(logging.WARNING, f"The journal failed, and is off ({cause}). Training goes on.")
            self._has_failed, self._seen = True, _Seen()
        return None

    def before_prepare(self, ranks: int) -> None:
        if self._inputs is not None:  # the model has been prepared again
            self._inputs.remove_hook()
        self._inputs = Inputs(ranks, self._settings.audit_every, self.run_local)

    def after_prepare(self, prepared: Module) -> None:
        assert self._inputs is not None
        self._inputs.watch(getattr(prepared, "_orig_mod", prepared))  # torch.compile wraps it under that name

    def note_clipping(self, clipping: Clipping) -> None:
        """What a second call in a step returns is no longer the norm before clipping."""
        self._seen.clipping = clipping if self._seen.clipping is None else clipping._replace(norm=None)

    def start(self, run: dict[str, Any], optimizer: Optimizer) -> None:
        """At a training's first step, since a model that is only evaluated gets no journal."""
        self.is_started, self.steps_taken, self.writer = True, 0, Writer(self._settings)
        self._schedule, self._recent = Schedule(self._settings.audit_every), RecentNorms()
        self.writer.start(None, {**run, "optimizer": type(optimizer).__name__}, {}, optimizer.defaults)

    def go_on_from(self, steps_taken: int, origin: Origin | None) -> None:
        if steps_taken != self.steps_taken:
            self.steps_taken, self._recent = steps_taken, RecentNorms()
            self.writer.write_resume(steps_taken, origin)

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Inside the optimizer's step, and so after a GradScaler has unscaled."""
        if not self.writer.is_on:
            return
        seen, params = self._seen, [param for group in optimizer.param_groups for param in group["params"]]
        seen.rate, seen.found_inf = largest_rate(optimizer.param_groups), bool(getattr(optimizer, "found_inf", False))
        if has_closure:  # the gradient is yet to be made
            return
        gradients = [Gradient(param, param.grad) for param in params if param.grad is not None]
        scale = float(getattr(optimizer, "grad_scale", None) or 1)  # a fused kernel unscales by itself
        seen.norms = _norms(gradients, scale, seen.clipping)
        if self._schedule.is_due:
            pieces = [MasterSlice(param, 0, param, 0, param.numel(), 0) for param in params if param.requires_grad]
            seen.stats = ParameterStats(FINGERPRINTS)
            seen.stats.take("gradient", gradients, 1 / scale)
            seen.stats.take_weights(pieces)
            seen.stats.before_update(pieces)

    def after_step(self, model: Module, was_skipped: bool, device: Any) -> None:
        self.steps_taken += 1
        if self._inputs is not None:  # also after a failure, as the other ranks may come to its collective
            self._seen.inputs = self._guarded(self._inputs.end_step, self.steps_taken, device)
        if self.writer.is_on:
            self.run_local(self._write, model, self._seen, was_skipped or self._seen.found_inf)
        self._seen = _Seen()
        self._schedule.note_step(self.steps_taken, False)

    def _write(self, model: Module, seen: _Seen, skipped: bool) -> None:
        before, after = (math.inf, math.inf) if skipped else seen.norms
        limit = float(seen.clipping.limit) if seen.clipping else 0.0
        limit = limit if math.isfinite(limit) else 0.0  # Trainer passes inf just to read the norm
        spike = 0.0
        if before is not None and math.isfinite(before):
            if (typical := self._recent.typical) and is_extreme(before, typical, limit):
                spike = before / typical
            self._recent.add(before, limit, False)
        record = StepRecord(self.steps_taken, before, after, limit, skipped, 1.0, "overflow" if skipped else None)
        self.writer.write_step(record, seen.rate, spike, [])
        if seen.stats is not None and not skipped:
            self._write_fingerprints(model, seen.stats, seen.inputs)

    def _write_fingerprints(self, model: Module, stats: ParameterStats, inputs: list[float] | None) -> None:
        stats.after_update()
        taken = {
            kind: {param: row for params, rows in stats.readings(kind) for param, row in zip(params, rows.tolist())}
            for kind in KINDS
        }
        zeros = [0.0] * FINGERPRINTS.width
        rows = {
            plain_name(name): {kind: taken[kind].get(param, zeros) for kind in KINDS}
            for name, param in model.named_parameters()
            if param in taken["weight"]
        }
        self.writer.write_fingerprints(self.steps_taken, inputs, rows)


def _norms(gradients: list[Gradient], scale: float, clipping: Clipping | None) -> tuple[float | None, float | None]:
    """The norm that a clipping has returned counts only if it is that of the whole gradient."""
    if clipping is None:
        norm = _measured((each.values for each in gradients), scale)
        return norm, norm
    clipped = {param for param in clipping.params if param.grad is not None}
    if clipping.norm is None or clipped != {each.param for each in gradients}:
        return None, _measured((each.values for each in gradients), scale)
    norm = float(clipping.norm)
    return norm, norm * min(1.0, float(clipping.limit) / (norm + CLIP_EPSILON))


def _measured(gradients: Iterable[Tensor], scale: float) -> float | None:
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    if not all(map(can_read, dense)):
        return None
    return math.sqrt(sum(as_floats([SQUARES.of(each, 0)[0] for each in dense if each.numel()]))) / scale
