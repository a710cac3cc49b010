"""Keeps the losses of each step, and names the rank and the micro-batch that stand out."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence

from ..compat.hooks import Call, Hooks, points
from ..compat.hooks.calls import Backward
from ..compat.optimizers.adapter import OptimizerAdapter
from ..messages import name_ranks
from ..run_info import Run
from ..settings import Settings
from ..step import Listener, Phase, Step
from ..utils.tensors import as_floats
from ..utils.types import Tensor
from .base import Callback, FailedElsewhere

_KEPT = 4096  # A script may call backward without ever stepping.
_OUTSTANDING = 1.5  # A loss stands out above this multiple of the others' median.

ByRank = Mapping[int, Sequence[float]]


class StepLosses(Callback):
    """Keeps the losses that go through `engine.backward`. They stay on the device until somebody reads them."""

    subject = "The diagnosis of skipped steps and spikes"

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(adapter, run, settings)
        self._finished: Sequence[Tensor] = ()
        self._under_way: deque[Tensor] = deque(maxlen=_KEPT)

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.RECORDED: self._finish_step}

    def outer_hooks(self) -> Hooks:
        return [points.BACKWARD.on(self._keep), points.DROP_SUMS.on(self.observing(self._forget))]

    def _keep(self, backward: Backward, adapter: OptimizerAdapter) -> object:
        """What zero_grad() has discarded goes during the next backward, so that one's loss is added after it."""
        loss = self.run_local(_copy_of_loss, backward)
        result = backward.proceed()
        if loss is not None:
            self._under_way.append(loss)
        return result

    def _forget(self, drop: Call) -> None:
        if self.adapter.step.phase is Phase.BACKWARD:  # The losses of a skipped step are needed to explain it.
            self._under_way.clear()

    def _finish_step(self, step: Step) -> None:
        self._finished, self._under_way = self._under_way, deque(maxlen=_KEPT)

    def read(self) -> list[float]:
        """Returns those of the step that has just been recorded. This waits for the device."""
        if self.is_off:
            raise FailedElsewhere
        return as_floats(list(self._finished))


def _copy_of_loss(backward: Backward) -> Tensor | None:
    """A replayed CUDA graph writes each loss to the same place."""
    loss = backward.loss
    return loss.detach().clone() if hasattr(loss, "detach") and loss.numel() == 1 else None


def _place(ranks: Sequence[int], index: int, count: int) -> str:
    return name_ranks(ranks) + (f", in micro-batch {index + 1} of {count}" if count > 1 else "")


def name_bad_micro_batches(losses: ByRank) -> str:
    """Names the ranks whose loss is not finite, each with its first such micro-batch. Returns "" if there is none."""
    ranks: dict[tuple[int, int], list[int]] = {}
    for rank, own in sorted(losses.items()):
        if (first := next((index for index, loss in enumerate(own) if not math.isfinite(loss)), None)) is not None:
            ranks.setdefault((first, len(own)), []).append(rank)
    places = [_place(ranks[key], *key) for key in sorted(ranks)]
    return ", and on ".join(places if len(places) <= 2 else [*places[:2], "others"])


def largest_loss(losses: ByRank) -> tuple[int, int] | tuple[None, None]:
    """Returns its rank and its micro-batch. The first that is not finite counts as the largest."""
    sizes = {(rank, number): abs(loss) for rank, own in sorted(losses.items()) for number, loss in enumerate(own, 1)}
    return max(sizes, key=lambda key: math.inf if math.isnan(sizes[key]) else sizes[key], default=(None, None))


def name_outstanding_loss(losses: ByRank) -> str:
    """Returns a sentence, or "" if no loss stands out."""
    sizes = sorted((abs(loss), rank, index) for rank, own in losses.items() for index, loss in enumerate(own))
    if len(sizes) < 2:
        return ""
    (size, rank, index), usual = sizes[-1], statistics.median(size for size, _, _ in sizes[:-1])
    if not size > _OUTSTANDING * usual:
        return ""
    return f"The loss is {size:.3g} on {_place([rank], index, len(losses[rank]))}, and about {usual:.3g} elsewhere."
