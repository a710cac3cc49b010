"""Keeps the same journal for a run without DeepSpeed, in which every rank holds the whole model and its gradient."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .. import messages
from ..audit.schedule import Schedule
from ..compat.adapter import MasterSlice
from ..compat.lazy import compile_check, torch
from ..layers.survey import FINGERPRINTS, KINDS, SQUARES, Survey, plain_name
from ..settings import Settings
from ..step import Gradient, StepRecord
from ..step.recent import RecentNorms, is_extreme
from ..step.step import CLIP_EPSILON
from . import data
from .describing import describe_run
from .writer import Writer

_inputs_of: weakref.WeakKeyDictionary[Any, data.DataPrint] = weakref.WeakKeyDictionary()  # by model
_compile_checks: list[Callable[[], bool]] = []  # looked up beforehand, since a compiler cannot trace that


def _see_inputs(model: Any, args: Any, kwargs: Any) -> None:
    """A function of the module, so that the model still pickles."""
    if (
        _compile_checks
        and not _compile_checks[0]()
        and model.training
        and torch.is_grad_enabled()
        and model in _inputs_of
    ):
        _inputs_of[model].see((args, kwargs))


class PlainKeeper:
    """Of one model. It holds no reference to that, which is the key under which it is kept."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self.steps_taken = 0
        self._settings, self._schedule, self._recent = settings, Schedule(settings.audit_every), RecentNorms()
        self._writer: Writer | None = None
        self._clipped: tuple[Any, float] | None = None  # the norm before clipping, and the limit
        self._handle: Any = None
        self._has_failed = False
        _compile_checks[:] = [compile_check()]
        self._watch_inputs(model)

    def note_clipping(self, norm: Any, limit: float) -> None:
        self._clipped = self._clipped or (norm, limit)

    def start(self, model: Any, optimizer: Any, precision: str, ranks: int, accumulation_steps: int) -> None:
        """At the first step, since a model that is only evaluated gets no journal."""
        if self._writer is None:
            facts = {**describe_run(model, precision, ranks, accumulation_steps), "optimizer": type(optimizer).__name__}
            self._writer = Writer(self._settings.journal or "")
            self._writer.start(self._settings, None, run=facts, patches={}, config=optimizer.defaults)

    def go_on_from(self, steps_taken: int) -> None:
        if steps_taken != self.steps_taken and self._writer is not None:
            self.steps_taken, self._recent = steps_taken, RecentNorms()
            self._writer.write("resume", step=steps_taken)

    @contextmanager
    def around_step(self, model: Any, optimizer: Any, sum_over_ranks: Callable[[Any], Any]) -> Iterator[None]:
        """A GradScaler unscales inside it, and may leave the optimizer's step out."""
        seen: dict[str, Any] = {}
        with optimizer.register_step_pre_hook(lambda *_: self._attempt(self._before_update, optimizer, seen)):
            yield
        self.steps_taken += 1
        skipped = not seen or bool(seen.get("found_inf"))
        self._attempt(self._write_step, seen, skipped)
        if self._schedule.is_due:  # whatever has happened on this rank, as the others come here too
            inputs = data.finished(sum_over_ranks(_inputs_of.pop(model, data.DataPrint()).table()))
            if not skipped:
                self._attempt(self._write_fingerprints, model, seen, inputs)
        self._clipped = None
        self._schedule.note_step(self.steps_taken, False)
        self._watch_inputs(model)

    def _watch_inputs(self, model: Any) -> None:
        if self._handle is not None:
            self._handle.remove()
        if self._schedule.is_due:
            _inputs_of[model] = data.DataPrint()
            self._handle = model.register_forward_pre_hook(_see_inputs, with_kwargs=True)

    def _attempt(self, work: Callable[..., None], *args: Any) -> None:
        try:
            if not self._has_failed and self._writer is not None and self._writer.is_on:
                work(*args)
        except Exception as error:
            self._has_failed = True
            messages.warn(f"The journal failed, and is off ({type(error).__name__}: {error}). Training goes on.")

    def _before_update(self, optimizer: Any, seen: dict[str, Any]) -> None:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        gradients = [Gradient(param, param.grad) for param in params if param.grad is not None]
        scale = float(getattr(optimizer, "grad_scale", None) or 1)  # a fused kernel unscales by itself
        squares = (SQUARES.of(each.values, 0).cpu() for each in gradients if each.values.numel())
        norm, limit = self._clipped or (sum(squares) ** 0.5 / scale, 0)
        rate = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
        seen.update(norm=norm, limit=limit, rate=rate, found_inf=getattr(optimizer, "found_inf", None))
        if self._schedule.is_due:
            pieces = [MasterSlice(param, 0, param, 0, param.numel(), 0) for param in params if param.requires_grad]
            survey = seen["survey"] = Survey(FINGERPRINTS)
            survey.take("gradient", gradients, 1 / scale)
            survey.take_weights(pieces)
            survey.before_update(pieces)

    def _write_step(self, seen: dict[str, Any], skipped: bool) -> None:
        assert self._writer is not None
        norm, limit = math.inf if skipped else float(seen["norm"]), float(seen.get("limit", 0))
        limit = limit if math.isfinite(limit) else 0.0  # Trainer passes inf just to read the norm
        clipped = norm * min(1.0, limit / (norm + CLIP_EPSILON)) if limit else norm
        typical = self._recent.typical
        spike = norm / typical if typical and is_extreme(norm, typical, limit) else 0.0
        if math.isfinite(norm):
            self._recent.add(norm, limit, False)
        record = StepRecord(self.steps_taken, norm, clipped, limit, skipped, 1.0, "overflow" if skipped else None)
        self._writer.write_step(record, seen.get("rate"), spike, [])

    def _write_fingerprints(self, model: Any, seen: dict[str, Any], inputs: list[float] | None) -> None:
        assert self._writer is not None
        survey, names = seen["survey"], {param: plain_name(name) for name, param in model.named_parameters()}
        survey.after_update()
        taken = {
            kind: {param: row for params, rows in survey.readings(kind) for param, row in zip(params, rows.tolist())}
            for kind in KINDS
        }
        zeros = [0.0] * FINGERPRINTS.width
        rows = {
            name: {kind: taken[kind].get(param, zeros) for kind in KINDS}
            for param, name in names.items()
            if param in taken["weight"]
        }
        self._writer.write_fingerprints(self.steps_taken, inputs, rows)
