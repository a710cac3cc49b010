"""Checks that the ranks hold the same weights, and have reduced the same parameters in the same order."""

from __future__ import annotations

import math

from ...compat import parallel
from ...compat.hooks import Hooks, points
from ...compat.hooks.calls import Partition, ReduceBucket
from ...compat.optimizers.zero import ZeroAdapter
from ...compat.optimizers.zero3 import Zero3Adapter
from ...compat.optimizers.zero12 import Zero12Adapter
from ...fingerprint.layout import all_reduce_tables
from ...fingerprint.sketch import Readings, can_read, plain
from ...run_info import Family, OptimizerKind, Symptom
from ...step import Step
from ...utils.naming import grouped
from ...utils.tensors import checksum
from ..audited_step import AuditedStep
from ..capture.reductions import Reductions
from ..host import Host
from ..record import AuditReport, Discrepancy
from .base import Check

_ORDER = "order"


class ReplicasCheck(Check):
    """It also reports as "order", since one collective serves both. It follows the reductions in every step."""

    name, needs_reduction = "replicas", True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._reductions = Reductions()

    def inner_hooks(self, audited: AuditedStep | None) -> Hooks:
        """These see a bucket at a time. A hook for each parameter would add 1% to an iteration."""
        return [points.REDUCE_BUCKET.on(self.host.observing(self._note_bucket))]

    def outer_hooks(self, audited: AuditedStep | None) -> Hooks:
        """ZeRO-3's bucket is reduced by now, and a patch may split it otherwise on each rank."""
        return [points.PARTITION_GRADS.on(self.host.observing(self._note_partitions))]

    def _note_bucket(self, reduce: ReduceBucket) -> None:
        assert isinstance(self.adapter, Zero12Adapter)
        self._reductions.note(self.adapter.keys_in_bucket(reduce.dtype))

    def _note_partitions(self, partition: Partition) -> None:
        assert isinstance(self.adapter, Zero3Adapter)
        if not self.adapter.is_submitting_zeros:
            self._reductions.note(tuple(map(id, partition.params)))

    def judge(self, audited: AuditedStep, step: Step, report: AuditReport) -> None:
        adapter, layout, exchange = self.adapter, audited.layout, self.host.exchange
        optimized = set(adapter.optimized_parameters())
        params = [param for param in (*layout.row_of, *layout.left_out) if param in optimized]
        history, checksums = [(0, 0)] * len(params), {}
        if isinstance(adapter, ZeroAdapter):
            report.checks.append(_ORDER)
            key_of = id if adapter.family is Family.ZERO3 else adapter.key_of  # Each is the cheapest for its hook.
            by_key, self._reductions = self._reductions.by_key(), Reductions()
            history = [by_key.get(key_of(param), (0, 0)) for param in params]
        # ZeRO-3 has no copies, and 0/1 Adam lets them drift between its exchanges.
        if adapter.family is not Family.ZERO3 and adapter.kind is not OptimizerKind.ZERO_ONE:
            report.checks.append(self.name)
            checksums = Readings((each, checksum(it)) for each in params if can_read(it := plain(each))).numbers()
            if len(checksums) < len(params):
                report.not_judged[self.name] = "some weights are of a type that cannot be read"
        rows = [(*each, checksums.get(param, 0)) for param, each in zip(params, history)]
        differing = exchange(parallel.differ_among_replicas, params, rows, 3)
        # Each group of expert replicas knows only of its own experts, so the ranks pool what they have found.
        own_apart = layout.zeros(1) + adapter.has_stepped_apart
        *marks, apart = all_reduce_tables(exchange, *map(layout.marks, differing), own_apart)
        partial, reordered, unequal = map(layout.names_where, marks)
        if names := partial or reordered:
            what = "on some ranks only" if partial else "in different orders on different ranks"
            advice = (
                "ZeRO then averages the gradients of different layers. Make every rank run the same layers in the "
                "same order, if need be on a dummy input that is weighted with 0."
            )
            headline = f"these parameters were reduced {what}: {grouped(names)}."
            report.faults.append(Discrepancy(_ORDER, Symptom.ORDER, names, headline, advice))
        if unequal and apart.any():
            report.not_judged[self.name] = "the replicas have taken steps with the reduction off"
        elif unequal:
            advice = "Look for code that changes weights or gradients on some ranks only."
            headline = f"these parameters differ between ranks: {grouped(unequal)}."
            size = math.inf if adapter.partitioned else 0.0  # Only ZeRO's step overwrites what a script has done.
            report.faults.append(Discrepancy(self.name, Symptom.REDUCTION, unequal, headline, advice, size))
