"""Reads whole weights and this rank's own parts of them. Nothing here waits for a stream or another rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...compat.optimizers.adapter import OptimizerAdapter, full_size
from ...fingerprint.bits import Bits
from ...fingerprint.sketch import can_read, plain
from ...run_info import Family
from ...utils.tensors import read_numbers
from ...utils.types import Tensor


class Reading(NamedTuple):
    """The sums of a whole weight at one moment."""

    moment: int
    is_fresh: bool  # DeepSpeed has just made it, so that the script cannot have written to it.
    total: int
    sample: int
    own_sample: int | None = None  # This covers only the range of this rank's own part.


class WeightReadings:
    """The sums stay on their devices until `wholes` and `parts` are called."""

    def __init__(self, adapter: OptimizerAdapter) -> None:
        self._adapter = adapter
        self._slices = {piece.param: piece for piece in adapter.master_slices}
        self._wholes: list[tuple[tuple[Tensor, int, bool], list[Tensor]]] = []
        self._parts: list[tuple[Tensor, list[Tensor]]] = []
        self._ranges: dict[Tensor, tuple[int, int]] = {}
        self.unreadable: set[Tensor] = set()

    def read(self, param: Tensor, moment: int, is_fresh: bool) -> None:
        """A fresh weight's part is read each time, since a script can swap it through `.data` and leave no trace."""
        size = full_size(param)
        if not size:
            return
        if not can_read(whole := plain(param)) or param.is_sparse or param.numel() != size:
            return self.unreadable.add(param)
        if is_fresh or param not in self._ranges:
            self._read_part(param, size)
        bits = Bits(whole, size)
        own = [bits.sample(*self._ranges[param])] if is_fresh and param in self._ranges else []
        self._wholes.append(((param, moment, is_fresh), [bits.total(), bits.sample(0, size), *own]))

    def _read_part(self, param: Tensor, size: int) -> None:
        adapter = self._adapter
        if adapter.family is Family.ZERO3:
            part, start, _ = adapter.own_weight(param)
        elif (piece := self._slices.get(param)) is not None:
            part, start = adapter.weight_of(piece), piece.param_start
        else:
            return
        if part is None or not can_read(part := plain(part)) or part.dtype != param.dtype:
            return self.unreadable.add(param)
        self._ranges[param] = own = start, part.numel()
        # Under torch_autocast, some gathers round the weight on its way, and others do not.
        ways = dict.fromkeys((part.dtype, adapter.gathered_dtype(param)))
        forms = [Bits(part.to(dtype).to(part.dtype), size, start) for dtype in ways]
        sums = [[bits.total(), bits.sample(*own)] for bits in forms]
        self._parts.append((param, [*sums[0], *sums[-1]]))

    def length_of_part(self, param: Tensor) -> int:
        return self._ranges.get(param, (0, 0))[1]

    def wholes(self) -> dict[Tensor, list[Reading]]:
        found = defaultdict(list)
        for ((param, moment, is_fresh), _), sums in zip(self._wholes, _on_host(sums for _, sums in self._wholes)):
            found[param].append(Reading(moment, is_fresh, *sums))
        return dict(found)

    def parts(self) -> dict[Tensor, list[tuple[int, ...]]]:
        """Each reading has the total and the sample, and then both again for the part as a gather may round it."""
        found = defaultdict(list)
        for (param, _), sums in zip(self._parts, _on_host(sums for _, sums in self._parts)):
            found[param].append(sums)
        return dict(found)


def _on_host(rows: Iterable[Sequence[Tensor]]) -> Iterator[tuple[int, ...]]:
    rows = list(rows)
    numbers = iter(read_numbers([each for row in rows for each in row]))
    return (tuple(int(next(numbers)) for _ in row) for row in rows)
