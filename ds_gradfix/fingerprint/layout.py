"""Tables with a row for each parameter of a data-parallel group. One all-reduce joins the ranks' parts of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, Protocol, TypeVar

from ..compat import parallel
from ..compat.engine import Engine
from ..compat.experts import expert_slot
from ..utils.lazy import torch
from ..utils.types import Arguments, Concatenate, Tensor

Result = TypeVar("Result")
_RESOLUTION = 2.0**40  # The sum of 8 million ranks' integers still fits in 64 bits.


class Exchange(Protocol):
    """The type of `Callback.exchange`, which runs a collective unless some rank has failed."""

    def __call__(
        self,
        collective: Callable[Concatenate[Engine, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result: ...


class Layout:
    """Gives each parameter a row, and makes tables with those rows, in fp64 on the host.

    An expert has a row for each expert-parallel rank, since those hold different tensors under the same name. A
    parameter whose parts reach beyond the data-parallel group has no row, and is listed in `left_out`.
    """

    def __init__(self, engine: Engine, names: Mapping[Tensor, str]) -> None:
        self.ranks = parallel.data_parallel_size(engine)
        self.row_of: dict[Tensor, int] = {}
        self.params: list[Tensor] = []  # The row of another rank's expert has this rank's counterpart.
        self.names: list[str] = []
        self.slots: list[tuple[int, int]] = []  # Each is an expert-parallel rank, and the number of such ranks.
        self.left_out: list[Tensor] = []
        for param, name in names.items():
            slot = None if parallel.is_partitioned_past_replicas(engine, param) else expert_slot(engine, param)
            if slot is None:
                self.left_out.append(param)
                continue
            own, count = slot
            self.row_of[param] = len(self.params) + own
            self.params += [param] * count
            self.names += [name] * count
            self.slots += [(each, count) for each in range(count)]

    def require_same_rows(self, exchange: Exchange) -> None:
        """Raise on all replicas if their tables differ in size, since an all-reduce of those would end the job."""
        most, fewest_negated = exchange(parallel.max_over_replicas, [len(self.params), -len(self.params)])
        if most != -fewest_negated:
            raise ValueError(f"some replicas have {most} parameters, and others {-fewest_negated}")

    def copies(self) -> Tensor:
        """Return a column that says how many ranks hold each row's parameter."""
        return host_vector(self.ranks / count for _, count in self.slots).unsqueeze(1)

    def zeros(self, width: int) -> Tensor:
        return torch.zeros(len(self.params), width, dtype=torch.float64, device="cpu")

    def table(self, width: int, parts: Iterable[tuple[Sequence[Tensor], Tensor]]) -> Tensor:
        """Add up the parts. Each is some parameters and a row for each, as `Readings.read` gives them."""
        table = self.zeros(width)
        for params, rows in parts:
            kept = [index for index, param in enumerate(params) if param in self.row_of]
            places = torch.tensor([self.row_of[params[index]] for index in kept], dtype=torch.int64, device="cpu")
            table.index_add_(0, places, rows[kept].to(table.dtype))
        return table

    def marks(self, params: Iterable[Tensor]) -> Tensor:
        """Return a column with 1 for these parameters, and 0 for the others."""
        table = self.zeros(1)
        table[[self.row_of[param] for param in params if param in self.row_of]] = 1
        return table

    def names_where(self, flags: Tensor) -> list[str]:
        """Return the names of the rows whose flag is not 0, each once."""
        return list(dict.fromkeys(name for name, flag in zip(self.names, flags.flatten().tolist()) if flag))


def host_vector(values: Iterable[float]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.float64, device="cpu")


def all_reduce_tables(exchange: Exchange, *tables: Tensor, operation: Literal["SUM", "MAX"] = "SUM") -> list[Tensor]:
    """Reduce the tables over the data-parallel group, in one collective."""
    whole = exchange(parallel.reduce_over_replicas, torch.cat(tables, 1), operation)
    return list(whole.split([table.shape[1] for table in tables], 1))


def sums_and_midranges(exchange: Exchange, table: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """Return each cell's sum over the replicas, and the middle between its extremes on those that have `held` set.

    A sum in fp32 would round once for each rank, so the cells travel as integers, scaled by their largest value.
    """
    table = table.where(table.isfinite(), math.inf)  # A maximum may drop a NaN.
    extremes = (each.where(held > 0, -math.inf) for each in (table, -table))
    highest, lowest_negated = all_reduce_tables(exchange, *extremes, operation="MAX")
    unit = highest.maximum(lowest_negated) / _RESOLUTION
    integers = (table / unit).nan_to_num(0.0, 0.0, 0.0).round().long()
    sums = table.new_tensor(exchange(parallel.sum_over_replicas, integers.tolist())).view_as(table)
    return sums * unit, (highest - lowest_negated) / 2
