"""The ranks hold the same weights, and have reduced the same parameters in the same order."""

from __future__ import annotations

from typing import cast

from ...compat import parallel
from ...compat.hooks.calls import Partition, ReduceBucket
from ...compat.optimizers.adapter import OptimizerAdapter
from ...compat.optimizers.zero import ZeroAdapter
from ...compat.optimizers.zero12 import Zero12Adapter
from ...fingerprint.layout import Exchange, Layout, joined
from ...fingerprint.sketch import Readings, can_read
from ...run_info import Family, OptimizerKind, Symptom
from ...utils.naming import grouped
from ...utils.tensors import checksum
from ..capture.reductions import Reductions
from ..record import AuditReport, Discrepancy


class Replicas:
    """It follows the reductions in every step, and not only in audited ones."""

    def __init__(self, adapter: OptimizerAdapter) -> None:
        self.adapter = adapter
        self._reductions = Reductions()

    def note_bucket(self, reduce: ReduceBucket) -> None:
        """A bucket at a time: a hook for each parameter would add 1% to an iteration."""
        adapter = cast("Zero12Adapter", self.adapter)
        self._reductions.note(adapter.keys_in_bucket(reduce.dtype))

    def note_partitions(self, partition: Partition) -> None:
        self._reductions.note(tuple(map(id, partition.params)))

    def judge(self, exchange: Exchange, layout: Layout, report: AuditReport) -> None:
        adapter = self.adapter
        optimized = set(adapter.optimized_parameters())
        params = [param for param in (*layout.row_of, *layout.left_out) if param in optimized]
        history, checksums = [(0, 0)] * len(params), {}
        if isinstance(adapter, ZeroAdapter):
            report.links.append("order")
            key_of = id if adapter.family is Family.ZERO3 else adapter.key_of  # the cheapest in each hook
            by_key, self._reductions = self._reductions.by_key(), Reductions()
            history = [by_key.get(key_of(param), (0, 0)) for param in params]
        # ZeRO-3 has no copies, and 0/1 Adam lets them drift between its exchanges.
        if adapter.family is not Family.ZERO3 and adapter.kind is not OptimizerKind.ZERO_ONE:
            report.links.append("replicas")
            checksums = Readings((param, checksum(param)) for param in params if can_read(param)).numbers()
        rows = [(*each, checksums.get(param, 0)) for param, each in zip(params, history)]
        differing = exchange(parallel.differ_among_replicas, params, rows, 3)
        # Each group of experts knows only of its own.
        *marks, apart = joined(exchange, *map(layout.marks, differing), layout.zeros(1) + adapter.has_stepped_apart)
        partial, reordered, unequal = (layout.named(each.squeeze(1) > 0) for each in marks)
        if names := partial or reordered:
            what = "on some ranks only" if partial else "in different orders on different ranks"
            advice = (
                "ZeRO then averages the gradients of different layers. Make every rank run the same layers in the "
                "same order, if need be on a dummy input that is weighted with 0."
            )
            headline = f"these parameters were reduced {what}: {grouped(names)}."
            report.faults.append(Discrepancy("order", Symptom.ORDER, names, headline, advice))
        if unequal and apart.any():
            report.not_judged["replicas"] = "the replicas have taken steps with the reduction off"
        elif unequal:
            advice = "Look for code that changes weights or gradients on some ranks only."
            headline = f"these parameters differ between ranks: {grouped(unequal)}."
            report.faults.append(Discrepancy("replicas", Symptom.REDUCTION, unequal, headline, advice))
