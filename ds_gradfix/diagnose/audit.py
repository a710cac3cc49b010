"""Now and then, measures what is otherwise taken on trust."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from .. import messages
from ..compat import parallel
from ..compat.adapter import OptimizerAdapter
from ..compat.call import Call, Hooks
from ..compat.seams import Seam
from ..compat.zero import ZeroAdapter
from ..compat.zero12 import Zero12Adapter
from ..facts import ONEBIT_OPTIMIZERS, Family, Run
from ..settings import Settings
from .watcher import Watcher, checksum, grouped

FIRST_STEPS = 3
_TOLERANCE = 0.02  # bf16 keeps under three digits
_MODULUS = 2**31 - 1


class Audit(Watcher):
    def __init__(self, optimizer: OptimizerAdapter, run: Run, settings: Settings) -> None:
        super().__init__(optimizer, run, settings)
        self._owed = FIRST_STEPS if settings.audit_every else 0  # a skipped step passes its audit on
        self._squares: list[Any] = []  # of what the inner optimizer has received in this step
        self._measurable = True
        self._reductions = 0
        self._history: dict[int, tuple[int, int]] = {}  # by parameter key: how often it was reduced, and when
        self._reported: set[str] = set()

    def outer_hooks(self) -> Hooks:
        return {Seam.MODEL_STEP: self._around_step} if self.settings.audit_every else {}

    def inner_hooks(self) -> Hooks:
        if not self.settings.audit_every:
            return {}
        return {
            Seam.INNER_STEP: self._measure,
            Seam.REDUCE_BUCKET: self._note_bucket,
            Seam.PARTITION_GRADS: self._note_partitions,
        }

    def _note(self, keys: Iterable[int]) -> None:
        """A bucket at a time: a hook for each parameter would add 1% to an iteration."""
        history, moment = self._history, self._reductions
        for key in keys:
            moment += 1
            count, moments = history.get(key, (0, 0))
            history[key] = count + 1, (moments * 1009 + moment) % _MODULUS
        self._reductions = moment

    def _note_bucket(self, reduce: Call, optimizer: Zero12Adapter) -> object:
        self._note(optimizer.keys_in_bucket(reduce.argument("comm_dtype")))
        return reduce.proceed()

    def _note_partitions(self, partition: Call, optimizer: ZeroAdapter) -> object:
        self._note(map(id, partition.argument("params_to_release")))
        return partition.proceed()

    def _measure(self, step: Call, optimizer: OptimizerAdapter) -> object:
        if self._owed:
            # Some kernels are handed the scale, and unscale and clip by themselves.
            self._measurable &= not step.kwargs and getattr(optimizer.inner, "grad_scale", None) is None
            self._squares.append(parallel.own_squares(optimizer.engine, optimizer.gradients(), optimizer.partitioned))
        return step.proceed()

    def _around_step(self, step: Call, optimizer: OptimizerAdapter) -> object:
        if (optimizer.engine.global_steps + 1) % self.settings.audit_every == 0:
            self._owed = self._owed or 1
        result = step.proceed()
        if self._owed and not optimizer.skipped:
            self._owed -= 1
            self._check_norm()
            self._check_ranks()
        self._squares.clear()
        return result

    def _check_norm(self) -> None:
        optimizer, run = self.optimizer, self.run
        # Muon gets its update in place of the gradient, and the 1-bit optimizers get each rank's own.
        if run.optimizer in ("muon", *ONEBIT_OPTIMIZERS) or (run.family is Family.ZERO3 and run.moe):
            return
        # Under ZeRO-3, a CPU kernel may step without the optimizer's step().
        unknown = not self._measurable or (not self._squares and run.family is Family.ZERO3 and run.offload)
        received = parallel.norm_of_squares(optimizer.engine, [*self._squares, *([math.nan] if unknown else [])])
        reported = optimizer.norms()[1]
        if reported is None or not math.isfinite(received) or "norm" in self._reported:
            return
        if not math.isclose(received, reported, rel_tol=_TOLERANCE, abs_tol=1e-12):
            self._reported.add("norm")
            messages.warn(
                f"Audit of step {optimizer.engine.global_steps}: the optimizer received a gradient of norm "
                f"{received:.4g}, but the reported norm after clipping is {reported:.4g}. Something else scales, clips "
                "or drops gradients. Check for disabled patches, and run `ds-gradfix verify` on this config."
            )

    def _check_ranks(self) -> None:
        engine, names = self.optimizer.engine, self.names()
        params = self.optimizer.optimized_parameters()
        if isinstance(self.optimizer, ZeroAdapter):
            key_of = id if self.run.family is Family.ZERO3 else self.optimizer.key_of  # the cheapest in each hook
            history = [self._history.get(key_of(param), (0, 0)) for param in params]
            self._history, self._reductions = {}, 0
            differing = parallel.differ_among_replicas(engine, params, [count for count, _ in history])
            reordered = parallel.differ_among_replicas(engine, params, [moments for _, moments in history])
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
        if self.run.family is not Family.ZERO3 and self.run.optimizer != "zerooneadam":
            differing = parallel.differ_among_replicas(engine, params, [checksum(param) for param in params])
            self._report(
                "weights",
                [names.get(param, "?") for param in differing],
                "differ between ranks",
                "Look for code that changes weights or gradients on some ranks only, or that turns off the reduction.",
            )

    def _report(self, kind: str, names: list[str], finding: str, advice: str) -> None:
        if names and kind not in self._reported:
            self._reported.add(kind)
            step = self.optimizer.engine.global_steps
            self.warn_for_stage(f"Audit of step {step}: these parameters {finding}: {grouped(names)}. {advice}")
