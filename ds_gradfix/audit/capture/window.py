"""Follows one optimizer step's backwards, and adds up what the optimizer ought to receive from this rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

from ...compat import gradient_path, parallel
from ...compat.hooks import Call
from ...compat.hooks.calls import Backward, OfParameter, SetGradient
from ...compat.hooks.loop_calls import ZeroGrad
from ...compat.optimizers.adapter import OptimizerAdapter, full_size
from ...fingerprint.layout import Layout, host_vector
from ...fingerprint.sketch import WIDTH, Readings, can_read, fingerprint
from ...utils.lazy import torch
from ...utils.types import Dtype, Tensor
from ..host import Host
from .edits import Edits
from .loss_factor import LossFactor
from .parameter_hooks import ParameterHooks

_NUMBERS = 2**14  # With so many numbers for a whole gradient, one part of thousands can be weighed.
_WIDEST = 2**12
_WIDTH_IF_TIED = 2**7  # Pipeline stages add up their fingerprints of a tied weight, so they need the same width.
_NUMBERS_KEPT = 2**22  # Beyond these 16 MiB of single micro-batches, only the rank's sum is weighed.
_MOST_BACKWARDS = 4096  # A script may call backward without ever stepping.
_MOST_BARE_BACKWARDS = 256  # After this many in a row, the model may have moved to another engine.


class Doubt(Enum):
    """A reason why the gradient may differ from autograd's without any fault. A match still counts as passed."""

    EDITED = "the script changes gradients itself"
    MODULE_HOOK = "a module has a backward hook, which may change gradients"
    CLEARED = "the script called zero_grad() in the middle of the step"
    BARE = "a backward did not go through engine.backward()"
    INTERRUPTED = "the audit saw only a part of the step"
    UNREDUCED = "the script has turned the reduction off"
    OWN_CLIPPING = "the script has replaced DeepSpeed's clipping"
    WRAPPED = "the script has code of its own around DeepSpeed's reduction or step"
    OWN_SCALE = "the script scales the gradients itself"
    OTHER_REDUCTION = "DeepSpeed also reduces gradients across tensor-parallel ranks, or stages them"


class Window:
    """Records one accumulation window: all the backwards that lead to one optimizer step.

    The fingerprints of a backward are open while it runs, and are closed at the next call into or out of DeepSpeed.
    They then stay on the device until `add_up`. A bare backward is a `loss.backward()` that bypasses the engine.
    """

    def __init__(self, host: Host, layout: Layout, first: bool) -> None:
        adapter = host.adapter
        self.adapter, self.layout, self._host = adapter, layout, host
        self.width = _WIDTH_IF_TIED if parallel.tied_weights(adapter.engine) else _width_for(layout)
        self.doubts: set[Doubt] = set()
        self.trainable: set[Tensor] = set()  # These were trainable in at least one backward.
        self.dtypes: set[Dtype] = set()
        self._unseen: set[Tensor] = set()  # The hooks do not see the gradients of these.
        self._added_to: set[Tensor] = set()  # These already had a `.grad` when autograd's arrived.
        self._arrivals: Counter[Tensor] = Counter()  # It counts the gradients of the open backward.
        self._without_gradient: set[Tensor] = set()  # These have had no `.grad` since that backward began.
        self._given_up = self._is_cleared = self.has_zero_grad = self.has_engine_backward = False
        self._start_sums()
        self._depth, self._in_backward = 0, False  # The depth is that of the nested calls into DeepSpeed.
        # No script runs inside a pipeline's step.
        self._edits = None if adapter.engine.is_pipeline else Edits(adapter)
        if self._edits and not first:
            self._edits.script_takes_over(reduced=False)
        # A subclass, such as an FP8 weight, may well get ordinary gradients.
        readable = [param for param in layout.row_of if param.is_floating_point() and not param.is_meta]
        readable = [param for param in readable if not param.is_inference()]
        self.unreadable = set(layout.row_of) - set(readable)
        self._hooks = ParameterHooks([] if gradient_path.is_compiled(adapter.engine) else readable, self._on_gradient)

    def _start_sums(self) -> None:
        self.backwards = self._counted = 0  # The second is their number at the last engine.step().
        self.repeats = 0  # It counts the gradients that a parameter gets in one backward after its first.
        self.reached: set[Tensor] = set()  # Autograd has given these a gradient, if only zeros.
        self.has_unknown_factor = False
        self.uneven: set[Tensor] = set()
        self.total = self.layout.zeros(self.width)
        # These are the sums of the micro-batches' norms and squared norms, and the largest square of a running sum.
        self.norms, self.squares, self.peak = (self.layout.zeros(1) for _ in range(3))
        self.micro_batches: list[Tensor] | None = []
        self._open: dict[Tensor, Tensor] = {}
        self._factor = LossFactor()
        self._closed: list[tuple[Readings, LossFactor]] = []

    def remove_hooks(self) -> None:
        self._hooks.remove()

    def give_up(self) -> None:
        """Stop recording a step whose end may never come, so that it costs nothing from here on."""
        self.doubts.add(Doubt.INTERRUPTED)
        self.remove_hooks()
        self._given_up, self._edits = True, None

    @property
    def has_begun(self) -> bool:
        return bool(self.backwards or self._open)

    def _on_gradient(self, param: Tensor, gradient: Tensor | None) -> None:
        if self.adapter.engine.exists:  # The model may have gone on to another engine.
            self._host.run_local(self._see_gradient, param, gradient)
        else:
            self.remove_hooks()

    def _see_gradient(self, param: Tensor, gradient: Tensor | None) -> None:
        self._arrivals[param] += 1
        if not self._depth and self._arrivals[param] > _MOST_BARE_BACKWARDS:
            return self.give_up()
        if gradient is None or not can_read(gradient):
            if gradient is not None:
                self.unreadable.add(param)
            elif param.grad is not None:  # A kernel may write to .grad itself.
                self._unseen.add(param)
            return
        if not self._in_backward:
            if param in self._open and self.adapter.engine.is_pipeline:
                self._close(keep_factor=True)
            if not self._open and not self._depth and self._edits:
                self._edits.script_hands_back(self.has_begun)
        if param.grad is not None:
            self._added_to.add(param)
            if param in self._without_gradient:  # A kernel has written it, as for a tied head.
                self._unseen.add(param)
        if gradient_path.has_hook_after_accumulation(param):  # The script may take it off before the step.
            self._unseen.add(param)
        self._without_gradient.discard(param)
        self.dtypes.add(gradient.dtype)
        earlier, part = self._open.get(param), fingerprint(gradient, width=self.width)
        self._open[param] = part if earlier is None else earlier + part

    def see_output(self, before: Tensor | None, after: Tensor) -> None:
        """A bare backward relies on DeepSpeed's division at the outputs. An earlier pipeline stage must have none."""
        if self._given_up:
            return
        if self.adapter.engine.is_pipeline and not self._in_backward and self._open:
            self._close()
        if self._in_backward or self.adapter.engine.is_pipeline:
            self._factor.see_output(before, after)

    def around_zero_grad(self, call: ZeroGrad, adapter: OptimizerAdapter) -> object:
        """It must discard the sum, unless engine.step() has counted all of it as micro-batches of this step."""
        if not (self._edits and self.has_begun and not self._depth):
            return call.proceed()
        if not call.is_for_engine:
            is_a_part = not call.module_parameters.isdisjoint(map(id, self.layout.row_of))
            if is_a_part and adapter.partitioned and self.backwards > self._counted:
                self.doubts.add(Doubt.CLEARED)
            return call.proceed()
        self.has_zero_grad = True
        with self.inside_deepspeed():
            if adapter.training_loop and adapter.training_loop.has_had_backward:
                self.doubts.add(Doubt.CLEARED)
            elif self.backwards > self._counted:
                self.doubts.discard(Doubt.BARE)
                self._host.run_local(self._start_sums)
                self._is_cleared = True
                if adapter.engine.is_told_boundaries:  # The script may count its micro-batches in that way alone.
                    self.doubts.add(Doubt.CLEARED)
            return call.proceed()

    def see_engine_step(self, call: Call) -> None:
        if self._is_cleared and not self.has_begun:  # A script that steps right after zero_grad() may mean either.
            self.doubts.add(Doubt.CLEARED)
        self._counted = self.backwards + bool(self._open)

    def see_set_gradient(self, call: SetGradient) -> None:
        """The checksums miss this where the parameter has had no gradient to offload."""
        self._unseen.add(call.param)

    def see_read_gradient(self, call: OfParameter) -> None:
        """The script may edit what it gets in place, and the checksums cover only finished gradients."""
        if not (self.adapter.engine.at_boundary and call.param in self.reached):
            self._unseen.add(call.param)

    @contextmanager
    def inside_deepspeed(self, backward: Backward | None = None, ends_bare: bool = False) -> Iterator[None]:
        outermost = not (self._depth or self._given_up)
        if outermost:
            self._host.run_local(self._enter, backward, ends_bare)
        self._depth += 1
        try:
            yield
        except BaseException:
            self.doubts.add(Doubt.INTERRUPTED)
            raise
        finally:
            self._depth -= 1
            if outermost:
                self._host.run_local(self._leave)

    def _enter(self, backward: Backward | None, ends_bare: bool) -> None:
        if self._edits:
            if self._open and not ends_bare:
                self.doubts.add(Doubt.BARE)
            self._edits.script_hands_back(self.has_begun)
        self._close()
        if backward is not None:
            self._in_backward = self.has_engine_backward = True
            self._without_gradient = {param for param in self.layout.row_of if param.grad is None}
            self._factor.see_loss(backward, self.adapter)

    def _leave(self) -> None:
        self._close()
        self._in_backward = False
        if self._edits:
            self._edits.script_takes_over(reduced=self.adapter.engine.at_boundary)

    def _close(self, keep_factor: bool = False) -> None:
        factor = self._factor
        self.repeats += max(self._arrivals.values(), default=1) - 1
        self._arrivals.clear()
        self._without_gradient = set()
        if not (self._open or self._in_backward):
            return
        factor.finish(self.layout.row_of)
        self.trainable.update(self._open, (param for param in self.layout.row_of if param.requires_grad))
        self.has_unknown_factor |= len(factor.expected) > 1 or not (factor.has_loss or self.adapter.engine.is_pipeline)
        self.reached.update(self._open)
        self._closed.append((Readings(self._open.items()), factor))
        self._open, self._factor = {}, factor if keep_factor else LossFactor()
        self.backwards += 1
        if self.backwards == _MOST_BACKWARDS:
            self.give_up()
        if len(self._closed) * self.total.numel() > _NUMBERS_KEPT // 4 or len(self._closed) == _MOST_BACKWARDS:
            self.add_up(self.adapter.loss_scale)

    def end(self) -> None:
        """Stop recording, just before optimizer.step(). Later changes to gradients count as DeepSpeed's."""
        self.remove_hooks()
        self._enter(None, ends_bare=False)
        if any(module._backward_hooks for module in self.adapter.engine.model.modules()):
            self.doubts.add(Doubt.MODULE_HOOK)
        self._depth += 1

    def add_up(self, loss_scale: float) -> None:
        """Read the closed backwards from the device, and add them up with the weights that the caller asked for."""
        closed, self._closed = self._closed, []
        for readings, factor in closed:
            weighted = []
            for params, rows in readings.read():
                weights = host_vector(factor.weights(params, loss_scale)).unsqueeze(1)
                weighted.append((params, torch.cat([rows[:, :-1] * weights, rows[:, -1:] * weights**2], 1)))
            part, squares = self.layout.table(self.width + 1, weighted).split([self.width, 1], 1)
            self.total += part
            self.squares += squares
            self.norms += squares.sqrt()
            self.peak = self.peak.maximum(self.total.square().sum(1, keepdim=True))
            self.dtypes.update(filter(None, [factor.dtype]))
            if factor.divides_outputs:
                self.uneven |= factor.uneven
            if self.micro_batches is not None:
                self.micro_batches.append(part.float())
                if not self.keeps(len(self.micro_batches)):
                    self.micro_batches = None

    def keeps(self, micro_batches: int) -> bool:
        return micro_batches * self.total.numel() <= _NUMBERS_KEPT

    def changed_by_script(self) -> set[Tensor]:
        hooked = filter(gradient_path.has_hook_after_accumulation, self.layout.row_of)
        # A kernel that writes `.grad` itself hands autograd zeros, so that the hooks of the reduction still run.
        written = (param for param in self._added_to if not self.squares[self.layout.row_of[param]])
        return {*self._unseen, *self._hooks.lost(), *written, *hooked, *(self._edits.edited() if self._edits else ())}


def _width_for(layout: Layout) -> int:
    wanted = min(_NUMBERS // max(len(layout.params), 1), max(map(full_size, layout.params), default=0), _WIDEST)
    return max(1 << (wanted - 1).bit_length(), WIDTH)
