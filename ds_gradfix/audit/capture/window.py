"""Follows one optimizer step's backwards, and adds up what the optimizer ought to receive from this rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

from ...compat import gradient_path
from ...compat.hooks.calls import Backward
from ...compat.optimizers.adapter import OptimizerAdapter
from ...fingerprint.layout import Layout
from ...fingerprint.sketch import WIDTH, Readings, can_read, fingerprint
from ...utils.lazy import torch
from .edits import Edits
from .loss_factor import LossFactor
from .taps import Taps

_ROWS_KEPT = 2**17  # fingerprints of single micro-batches, which only serve to explain a finding: 9 MB
_MOST_BACKWARDS = 4096  # a script may call backward without ever stepping
_MOST_BARE_BACKWARDS = 256  # in a row; the model may have gone on to another engine


class Doubt(Enum):
    """What may make the gradient differ from autograd's without any fault. A match still counts."""

    EDITED = "the script changes gradients itself"
    CLEARED = "the script called zero_grad() in the middle of the step"
    BARE = "a backward went past the engine"
    INTERRUPTED = "the step was not seen whole"
    UNREDUCED = "the script has turned the reduction off"
    OWN_CLIPPING = "the script has replaced DeepSpeed's clipping"
    WRAPPED = "the script has code of its own around DeepSpeed's reduction or step"
    OWN_SCALE = "the script sees to the scale of the gradients itself"
    OTHER_REDUCTION = "DeepSpeed also reduces gradients across tensor-parallel ranks, or stages them"


class Window:
    def __init__(self, adapter: OptimizerAdapter, layout: Layout, run_local: Callable[..., Any], first: bool) -> None:
        self.adapter, self.layout, self._run_local = adapter, layout, run_local
        self.doubts: set[Doubt] = set()
        self.trainable: set[Any] = set()  # in any backward
        self.dtypes: set[Any] = set()
        self.backwards = 0
        self.has_unknown_factor = False
        self.uneven: set[Any] = set()
        self._unseen: set[Any] = set()  # their gradients arrive past the taps
        self._added_to: set[Any] = set()  # They already had a `.grad` when autograd's arrived.
        self.total = layout.zeros(WIDTH)
        # Of the parts: the sum of their norms and of their squares, and the largest square of a running sum.
        self.norms, self.squares, self.peak = (layout.zeros(1) for _ in range(3))
        self.micro_batches: list[Any] | None = []
        self._open: dict[Any, Any] = {}
        self._arrivals: Counter[Any] = Counter()  # since the last call into DeepSpeed
        self._given_up = False
        self._factor = LossFactor()
        self._closed: list[tuple[Readings, LossFactor]] = []
        self._depth, self._in_backward = 0, False  # of calls into DeepSpeed
        # No script runs inside a pipeline's step.
        self._edits = None if adapter.engine.is_pipeline else Edits(adapter)
        if self._edits and not first:
            self._edits.script_takes_over(reduced=False)
        readable = [param for param in layout.row_of if can_read(param) and param.is_floating_point()]
        readable = [param for param in readable if not param.is_inference()]
        self._unseen.update(set(layout.row_of) - set(readable))
        self._taps = Taps([] if gradient_path.is_compiled(adapter.engine) else readable, self._on_gradient)

    def remove_taps(self) -> None:
        self._taps.remove()

    def give_up(self) -> None:
        """For a step whose end may never come. It costs nothing from here on."""
        self.doubts.add(Doubt.INTERRUPTED)
        self.remove_taps()
        self._given_up, self._edits = True, None

    @property
    def has_begun(self) -> bool:
        return bool(self.backwards or self._open)

    def _on_gradient(self, param: Any, gradient: Any) -> None:
        self._run_local(self._see_gradient, param, gradient)

    def _see_gradient(self, param: Any, gradient: Any) -> None:
        if not self._depth:
            self._arrivals[param] += 1
            if self._arrivals[param] > _MOST_BARE_BACKWARDS:
                return self.give_up()
        if gradient is None or not can_read(gradient):
            if param.grad is not None or gradient is not None:  # a kernel may write to .grad itself
                self._unseen.add(param)
            return
        if not self._in_backward:
            if param in self._open and self.adapter.engine.is_pipeline:
                self._close(keep_factor=True)
            if not self._open and not self._depth and self._edits:
                self._edits.script_hands_back(self.has_begun)
        if param.grad is not None:
            self._added_to.add(param)
        self.dtypes.add(gradient.dtype)
        earlier, part = self._open.get(param), fingerprint(gradient)
        self._open[param] = part if earlier is None else earlier + part

    def see_output(self, before: Any, after: Any) -> None:
        """A bare backward relies on DeepSpeed's division there. An earlier pipeline stage must have none."""
        if self._given_up:
            return
        if self.adapter.engine.is_pipeline and not self._in_backward and self._open:
            self._close()
        if self._in_backward or self.adapter.engine.is_pipeline:
            self._factor.see_output(before, after)

    def see_zero_grad(self) -> None:
        if self._edits and self.has_begun and not self._depth:
            self.doubts.add(Doubt.CLEARED)

    def see_set_gradient(self, param: Any) -> None:
        """The checksums miss this where the parameter has had no gradient to offload."""
        self._unseen.add(param)

    @contextmanager
    def inside_deepspeed(self, backward: Backward | None = None, ends_bare: bool = False) -> Iterator[None]:
        outermost = not (self._depth or self._given_up)
        if outermost:
            self._run_local(self._enter, backward, ends_bare)
        self._depth += 1
        try:
            yield
        except BaseException:
            self.doubts.add(Doubt.INTERRUPTED)
            raise
        finally:
            self._depth -= 1
            if outermost:
                self._run_local(self._leave)

    def _enter(self, backward: Backward | None, ends_bare: bool) -> None:
        if self._edits:
            if self._open and not ends_bare:
                self.doubts.add(Doubt.BARE)
            self._edits.script_hands_back(self.has_begun)
        self._close()
        if backward is not None:
            self._in_backward = True
            self._factor.see_loss(backward, self.adapter)

    def _leave(self) -> None:
        self._close()
        self._in_backward = False
        if self._edits:
            self._edits.script_takes_over(reduced=self.adapter.engine.at_boundary)

    def _close(self, keep_factor: bool = False) -> None:
        factor = self._factor
        self._arrivals.clear()
        if not (self._open or self._in_backward):
            return
        factor.finish(self.layout.row_of)
        self.trainable.update(self._open, (param for param in self.layout.row_of if param.requires_grad))
        self.has_unknown_factor |= len(factor.owed) > 1 or not (factor.has_loss or self.adapter.engine.is_pipeline)
        self._closed.append((Readings(self._open.items()), factor))
        self._open, self._factor = {}, factor if keep_factor else LossFactor()
        self.backwards += 1
        if self.backwards == _MOST_BACKWARDS:
            self.give_up()
        if len(self._closed) * len(self.layout.params) > _ROWS_KEPT or len(self._closed) == _MOST_BACKWARDS:
            self.add_up(self.adapter.loss_scale)

    def end(self) -> None:
        """At the optimizer's step, ahead of DeepSpeed. It takes the place of entering DeepSpeed for good."""
        self.remove_taps()
        self._enter(None, ends_bare=False)
        self._depth += 1

    def add_up(self, loss_scale: float) -> None:
        """Reads the micro-batches so far, and weights them as the caller asked."""
        closed, self._closed = self._closed, []
        for readings, factor in closed:
            table = self.layout.zeros(WIDTH + 1)
            for params, rows in readings.read():
                weights = self.layout.column(factor.weights(params, loss_scale)).unsqueeze(1)
                self.layout.add(table, params, torch.cat([rows[:, :WIDTH] * weights, rows[:, WIDTH:] * weights**2], 1))
            part, squares = table.split([WIDTH, 1], 1)
            self.total += part
            self.squares += squares
            self.norms += squares.sqrt()
            self.peak = self.peak.maximum(self.total.square().sum(1, keepdim=True))
            self.dtypes.update(filter(None, [factor.dtype]))
            self.uneven |= factor.uneven if factor.divides_outputs else set()
            if self.micro_batches is not None:
                self.micro_batches.append(part.float())
                if len(self.micro_batches) * len(part) > _ROWS_KEPT:
                    self.micro_batches = None

    def changed_by_script(self) -> set[Any]:
        hooked = filter(gradient_path.has_hook_after_accumulation, self.layout.row_of)
        # A kernel that writes `.grad` itself hands autograd zeros, so that the hooks of the reduction still run.
        written = (param for param in self._added_to if not self.squares[self.layout.row_of[param]])
        return {*self._unseen, *self._taps.lost(), *written, *hooked, *(self._edits.edited() if self._edits else ())}
