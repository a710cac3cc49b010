"""The ranks hold the same weights, and have reduced the same parameters in the same order."""

from __future__ import annotations

from collections.abc import Iterable

from ..compat import parallel
from ..compat.adapter import OptimizerAdapter
from ..compat.calls import Partition, ReduceBucket
from ..compat.tensors import checksum
from ..compat.zero import ZeroAdapter
from ..compat.zero12 import Zero12Adapter
from ..diagnose.naming import grouped
from ..facts import Family, OptimizerKind, Symptom
from .fingerprints import Readings, can_read
from .layout import Exchange, Layout, joined
from .record import Fault, Report

_MODULUS = 2**31 - 1


class Replicas:
    """It follows the reductions in every step, and not only in audited ones."""

    def __init__(self, adapter: OptimizerAdapter) -> None:
        self.adapter = adapter
        self._reductions = 0
        self._history: dict[int, tuple[int, int]] = {}  # by parameter key: how often it was reduced, and when

    def _note(self, keys: Iterable[int]) -> None:
        """A bucket at a time: a hook for each parameter would add 1% to an iteration."""
        history, moment = self._history, self._reductions
        for key in keys:
            moment += 1
            count, moments = history.get(key, (0, 0))
            history[key] = count + 1, (moments * 1009 + moment) % _MODULUS
        self._reductions = moment

    def note_bucket(self, reduce: ReduceBucket) -> None:
        assert isinstance(self.adapter, Zero12Adapter)
        self._note(self.adapter.keys_in_bucket(reduce.dtype))

    def note_partitions(self, partition: Partition) -> None:
        self._note(map(id, partition.params))

    def judge(self, exchange: Exchange, layout: Layout, report: Report) -> None:
        adapter = self.adapter
        optimized = set(adapter.optimized_parameters())
        params = [param for param in (*layout.row_of, *layout.left_out) if param in optimized]
        history, checksums = [(0, 0)] * len(params), {}
        if isinstance(adapter, ZeroAdapter):
            report.links.append("order")
            key_of = id if adapter.family is Family.ZERO3 else adapter.key_of  # the cheapest in each hook
            history = [self._history.get(key_of(param), (0, 0)) for param in params]
            self._history, self._reductions = {}, 0
        # ZeRO-3 has no copies, and 0/1 Adam lets them drift between its exchanges.
        if adapter.family is not Family.ZERO3 and adapter.kind is not OptimizerKind.ZERO_ONE:
            report.links.append("replicas")
            checksums = Readings((param, checksum(param)) for param in params if can_read(param)).numbers()
        rows = [(*each, checksums.get(param, 0)) for param, each in zip(params, history)]
        differing = exchange(parallel.differ_among_replicas, params, rows, 3)
        # Each group of experts knows only of its own.
        partial, reordered, unequal = (
            layout.named(each.squeeze(1) > 0) for each in joined(exchange, *map(layout.marks, differing))
        )
        if names := partial or reordered:
            what = "on some ranks only" if partial else "in different orders on different ranks"
            advice = (
                "ZeRO then averages the gradients of different layers. Make every rank run the same layers in the "
                "same order, if need be on a dummy input that is weighted with 0."
            )
            headline = f"these parameters were reduced {what}: {grouped(names)}."
            report.faults.append(Fault("order", Symptom.ORDER, names, headline, advice))
        if unequal:
            advice = "Look for code that changes weights or gradients on some ranks only, or turns off the reduction."
            headline = f"these parameters differ between ranks: {grouped(unequal)}."
            report.faults.append(Fault("replicas", Symptom.REDUCTION, unequal, headline, advice))
