"""The weights link: the model's weights are the masters, rounded. It must hold before a step, and after it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from ...compat.optimizers.adapter import MasterSlice, OptimizerAdapter
from ...fingerprint.layout import Exchange, Layout, joined
from ...fingerprint.sketch import WIDTH, Readings, can_read, fingerprint
from ...run_info import Symptom
from ...utils.lazy import torch
from ...utils.naming import grouped
from ...utils.rounding import USUAL_WEIGHT, is_only_rounded, slack_of
from ...utils.tensors import checksum, differs_once_rounded
from ..record import AuditReport, Discrepancy
from .patterns import percent

LINK = "weights"
_SUMMATION = 1e-5  # the fingerprints' own error


class WeightsLink:
    """Each rank looks at the part that it updates. The check of the replicas covers the rest."""

    def __init__(self, adapter: OptimizerAdapter, layout: Layout, stale: Collection[Any]) -> None:
        """`stale` are the parameters whose masters a load has just left as they were."""
        self.adapter, self.layout = adapter, layout
        self._unreadable: set[Any] = set()
        self._stale = self._distances(stale)
        self._edited = layout.zeros(2)
        self._checksums = self._take_checksums()

    def _pairs(self) -> Iterator[tuple[MasterSlice, Any]]:
        for piece in self.adapter.master_slices:
            if piece.master is not piece.param and piece.length:
                weight = self.adapter.weight_of(piece)
                if weight is None or not can_read(weight) or self.adapter.is_on_disk(piece):
                    self._unreadable.add(piece.param)
                else:
                    yield piece, weight

    def _take_checksums(self) -> Readings:
        return Readings((piece.param, checksum(weight)) for piece, weight in self._pairs())

    def _distances(self, among: Collection[Any] | bool, but_for_rounding: bool = False) -> Any:
        """For those that differ: the squared distance, and the master's squared norm."""
        pairs = [pair for pair in self._pairs() if (among if isinstance(among, bool) else pair[0].param in among)]
        flags = Readings((piece.param, differs_once_rounded(piece.of(piece.master), it)) for piece, it in pairs)
        differing, table = flags.numbers(), self.layout.zeros(2)
        for piece, weight in pairs:
            if differing[piece.param]:
                master = piece.of(piece.master)
                if but_for_rounding and is_only_rounded(weight, master, self.adapter.gathered_dtype(piece.param)):
                    continue
                ours, theirs = (fingerprint(each).cpu() for each in (master, weight))
                square = (ours - theirs)[:WIDTH].square().sum().nan_to_num(1.0).clamp(min=torch.finfo().tiny)
                if but_for_rounding and square <= _left_by_undoing(weight, float(ours[WIDTH])):
                    continue
                self.layout.add(table, [piece.param], torch.stack([square, ours[WIDTH]]).unsqueeze(0))
        return table

    def see_step_begin(self) -> None:
        """A script that writes to the masters alone, as safe_set_full_fp32_param does, loses nothing."""
        before, now = self._checksums.numbers(), self._take_checksums().numbers()
        self._edited = self._distances({param for param in now if now[param] != before.get(param)}, True)

    def judge(self, exchange: Exchange, report: AuditReport) -> None:
        tables = (self._stale, self._edited, self._distances(True), self.layout.marks(self._unreadable))
        *found, unreadable = joined(exchange, *tables)
        if self.adapter.partitioned or any(piece.master is not piece.param for piece in self.adapter.master_slices):
            report.links.append(LINK)
        if self.adapter.engine.quantizes_after_step:
            report.not_judged[LINK] = "DeepSpeed quantises the weights after each step"
            return
        if unreadable.any():
            report.not_judged[LINK] = "the masters or the weights are on disk, or of a type that cannot be read"
        for table, (symptom, moment, explanation) in zip(found, _MOMENTS):
            if (off := table[:, 0] > 0).any():
                names, error = self.layout.named(off), float((table[off, 0] / table[off, 1]).max().sqrt())
                extent = f", by up to {percent(error)}" if error < 100 else ""
                headline = f"{moment}, these weights differ from their masters{extent}: {grouped(names)}."
                report.faults.append(Discrepancy(LINK, symptom, names, headline, explanation))


def master_checksums(adapter: OptimizerAdapter) -> dict[Any, Any]:
    pieces = (each for each in adapter.master_slices if each.master is not each.param and each.length)
    readable = (each for each in pieces if not adapter.is_on_disk(each) and can_read(each.master))
    return dict(Readings((each.param, checksum(each.of(each.master))) for each in readable).numbers())


def left_by_load(adapter: OptimizerAdapter, checksums_before: dict[Any, Any] | None) -> set[Any]:
    return {param for param, now in master_checksums(adapter).items() if (checksums_before or {}).get(param) == now}


def _left_by_undoing(weight: Any, square: float) -> float:
    """The squared distance that rounding can leave when a script adds something and takes it off again, as SAM does."""
    return max(slack_of(weight), _SUMMATION) ** 2 * max(square, weight.numel() * USUAL_WEIGHT**2)


_MOMENTS = (
    (
        Symptom.RESUME,
        "after the load",
        "The step has put the old masters in place of the loaded weights. Load them before deepspeed.initialize().",
    ),
    (
        Symptom.EDIT,
        "before the step",
        "They were changed after deepspeed.initialize(), and the step has undone that. Change them before it, or "
        "under torch.no_grad() and not through .data, which the weight-edits patch can follow.",
    ),
    (Symptom.UPDATE, "after the step", "The update has not reached the model."),
)
