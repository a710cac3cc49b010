"""Stops a run that discards a part of a backward which the optimizer's wrapper has already added to its sums."""

from __future__ import annotations

from collections.abc import Mapping

from ..compat import parallel
from ..compat.hooks import Call, Hooks, points
from ..compat.hooks.loop_calls import TorchZeroGrad, ZeroGrad
from ..compat.optimizers.usage import hooks_noting_reached
from ..step import Listener, Phase, Step
from ..utils.tensors import any_nonzero, read_numbers
from .base import Callback

_PARTLY_DISCARDED = (
    "Between two backwards, the script calls zero_grad() on a part of the model. DeepSpeed has already taken that "
    "part's gradients, and would apply them. Freeze the part for the first backward, or give it an engine of its own."
)


class ClearedParts(Callback):
    """Each rank can only read its own share of the sums, so the ranks compare notes in the step."""

    subject = "The check of zero_grad() on a part of the model"
    _has_seen_call = False
    _keeps_part: bool | None = None  # It is None unless the script has discarded a part of this step's gradients.

    def start(self) -> None:
        self._parts: set[int] = set()  # By id, these parameters were cleared since the last backward.

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.NORM_KNOWN: self._compare_ranks}

    def outer_hooks(self) -> Hooks:
        hooks = [points.TORCH_ZERO_GRAD.on(self.observing(self._see_call))] if self.adapter.partitioned else []
        if self.settings.observe:  # Otherwise unused-params has these.
            hooks += hooks_noting_reached(self.run.family)
        if self._has_seen_call:
            hooks += [point.on(self.observing(self._read_sums)) for point in (points.BACKWARD, points.OUTPUT_GRADIENT)]
            hooks.append(points.ZERO_GRAD.on(self.observing(self._see_call)))
            # A script that steps right after zero_grad() trains as on stock.
            hooks.append(points.ENGINE_STEP.on(self.observing(lambda step: self._parts.clear())))
            hooks.append(points.DROP_SUMS.on(self.observing(self._forget)))
        return () if self.run.pipeline else hooks

    def _see_call(self, zero_grad: ZeroGrad) -> None:
        if isinstance(zero_grad, TorchZeroGrad) and (part := zero_grad.missed_part):
            self._parts |= part
            if not self._has_seen_call:
                self._has_seen_call = True
                self.renew_hooks()
        elif self._parts and zero_grad.is_for_engine:
            self._parts.clear()

    def _forget(self, drop: Call) -> None:
        self._keeps_part = None

    def _read_sums(self, backward: Call) -> None:
        """Where the sums cannot be read yet, it is enough that the backward has reached the part."""
        adapter, parts, self._parts = self.adapter, self._parts, set()
        if not parts or adapter.can_discard_parts or adapter.has_gradients_only_for(parts):
            return
        if not adapter.shards_gradients or (adapter.engine.at_boundary and adapter.usage.reached):
            sums = (each.values for each in adapter.editable_gradients(reduced=True) if id(each.param) in parts)
            self._keeps_part = self._keeps_part or any(read_numbers(list(map(any_nonzero, sums))))
        else:
            self._keeps_part = True

    def _compare_ranks(self, step: Step) -> None:
        keeps_part, self._keeps_part = self._keeps_part, None
        if self.settings.observe:
            self.adapter.usage.reached = None
        if keeps_part is None or self._has_met_stop or not parallel.all_ranks_are_here(self.adapter.engine, "parts"):
            return
        if self.holds_on_any_rank(lambda: keeps_part):
            self.stop_now("zero-grad", _PARTLY_DISCARDED)
