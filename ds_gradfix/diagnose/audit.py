"""Now and then, measures what is otherwise taken on trust."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from .. import messages
from ..compat import parallel, seams
from ..compat.adapter import OptimizerAdapter, full_size
from ..compat.calls import InnerStep, Partition, ReduceBucket
from ..compat.lazy import accelerator
from ..compat.seams import Hooks
from ..compat.tensors import checksum, read_numbers
from ..compat.zero import ZeroAdapter
from ..compat.zero12 import Zero12Adapter
from ..facts import Family, OptimizerKind, Run
from ..settings import Settings
from ..step import Listener, Phase, Step
from .naming import grouped
from .watcher import Watcher

FIRST_STEPS = 3
_TOLERANCE = 0.02  # bf16 keeps under three digits
# The CPU sums a long fp32 tensor inexactly, for DeepSpeed and for PyTorch's own clipping alike.
_CPU_ERROR_PER_ELEMENT = 2**-28
_MODULUS = 2**31 - 1


class Audit(Watcher):
    subject = "The audit"

    def __init__(self, adapter: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(adapter, run, settings)
        self._owed = FIRST_STEPS if settings.audit_every else 0  # a skipped step passes its audit on
        self._squares: list[Any] = []  # of what the inner optimizer has received in this step
        self._measurable = True
        self._reductions = 0
        self._history: dict[int, tuple[int, int]] = {}  # by parameter key: how often it was reduced, and when
        self._reported: set[str] = set()

    def listeners(self) -> Mapping[Phase, Listener]:
        return {Phase.GRADIENTS_FINAL: self._begin, Phase.RECORDED: self._finish} if self.settings.audit_every else {}

    def inner_hooks(self) -> Hooks:
        if not self.settings.audit_every:
            return ()
        return [
            seams.INNER_STEP.on(self.observing(self._measure)),
            seams.REDUCE_BUCKET.on(self.observing(self._note_bucket)),
            seams.PARTITION_GRADS.on(self.observing(self._note_partitions)),
        ]

    def _note(self, keys: Iterable[int]) -> None:
        """A bucket at a time: a hook for each parameter would add 1% to an iteration."""
        history, moment = self._history, self._reductions
        for key in keys:
            moment += 1
            count, moments = history.get(key, (0, 0))
            history[key] = count + 1, (moments * 1009 + moment) % _MODULUS
        self._reductions = moment

    def _note_bucket(self, reduce: ReduceBucket) -> None:
        assert isinstance(self.adapter, Zero12Adapter)
        self._note(self.adapter.keys_in_bucket(reduce.dtype))

    def _note_partitions(self, partition: Partition) -> None:
        self._note(map(id, partition.params))

    def _measure(self, step: InnerStep) -> None:
        adapter = self.adapter
        if self._owed:
            self._measurable &= not step.hands_over_scale and getattr(adapter.inner, "grad_scale", None) is None
            self._squares.append(
                parallel.own_squares(adapter.engine, adapter.received_gradients(), adapter.partitioned)
            )

    def _begin(self, step: Step) -> None:
        if step.number % self.settings.audit_every == 0:
            self._owed = self._owed or 1
        self._squares = []

    def _finish(self, step: Step) -> None:
        if self._owed and not step.skipped:
            self._owed -= 1
            self.meet(self._check)

    def _check(self) -> None:
        self._check_norm()
        self._check_ranks()

    def _tolerance(self) -> float:
        if accelerator().device_name() != "cpu":
            return _TOLERANCE
        return max(_TOLERANCE, _CPU_ERROR_PER_ELEMENT * max(map(full_size, self.adapter.parameters()), default=0))

    def _check_norm(self) -> None:
        adapter, run = self.adapter, self.run
        # Muon gets its update in place of the gradient, and the 1-bit optimizers get each rank's own.
        if run.kind is not OptimizerKind.ORDINARY or (run.family is Family.ZERO3 and run.moe):
            return
        # Under ZeRO-3, a CPU kernel may step without the optimizer's step().
        unknown = not self._measurable or (not self._squares and run.family is Family.ZERO3 and run.offload)
        received = self.exchange(parallel.norm_of_squares, [*self._squares, *([math.nan] if unknown else [])])
        reported = adapter.step.norms()[1]
        if reported is None or not math.isfinite(received) or "norm" in self._reported:
            return
        if not math.isclose(received, reported, rel_tol=self._tolerance(), abs_tol=1e-12):
            self._reported.add("norm")
            messages.warn(
                f"Audit of step {adapter.engine.steps_taken}: the optimizer received a gradient of norm "
                f"{received:.4g}, but the reported norm after clipping is {reported:.4g}. Something else scales, clips "
                "or drops gradients. Check for disabled patches, and run `ds-gradfix verify` on this config."
            )

    def _check_ranks(self) -> None:
        names = self.names()
        params = self.adapter.optimized_parameters()
        if isinstance(self.adapter, ZeroAdapter):
            key_of = id if self.run.family is Family.ZERO3 else self.adapter.key_of  # the cheapest in each hook
            history = [self._history.get(key_of(param), (0, 0)) for param in params]
            self._history, self._reductions = {}, 0
            differing = self.exchange(parallel.differ_among_replicas, params, [count for count, _ in history])
            reordered = self.exchange(parallel.differ_among_replicas, params, [moments for _, moments in history])
            self._report(
                "order",
                [names.get(param, "?") for param in differing or reordered],
                "were reduced on some ranks only"
                if differing
                else "were reduced in different orders on different ranks",
                "ZeRO then averages the gradients of different layers. Make every rank run the same layers in the "
                "same order, if need be on a dummy input that is weighted with 0.",
            )
        # ZeRO-3 has no copies, and 0/1 Adam lets them drift between its exchanges.
        if self.run.family is not Family.ZERO3 and self.run.kind is not OptimizerKind.ZERO_ONE:
            checksums = read_numbers([checksum(param) for param in params])
            differing = self.exchange(parallel.differ_among_replicas, params, checksums)
            self._report(
                "weights",
                [names.get(param, "?") for param in differing],
                "differ between ranks",
                "Look for code that changes weights or gradients on some ranks only, or that turns off the reduction.",
            )

    def _report(self, kind: str, names: list[str], finding: str, advice: str) -> None:
        if names and kind not in self._reported:
            self._reported.add(kind)
            step = self.adapter.engine.steps_taken
            self.warn_for_stage(f"Audit of step {step}: these parameters {finding}: {grouped(names)}. {advice}")
