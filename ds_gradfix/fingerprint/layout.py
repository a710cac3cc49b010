"""Tables with a row for each parameter of a data-parallel group. One all-reduce joins the ranks' parts of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..compat import parallel
from ..compat.engine import Engine
from ..compat.experts import expert_slot
from ..utils.lazy import torch
from .sketch import Readings

Exchange = Callable[..., Any]  # Callback.exchange


class Layout:
    """An expert has a row for each expert-parallel rank, since those hold other tensors under the same name."""

    def __init__(self, engine: Engine, names: Mapping[Any, str]) -> None:
        self.ranks = parallel.data_parallel_size(engine)
        self.row_of: dict[Any, int] = {}  # for this rank's own
        self.params: list[Any] = []  # by row; for another rank's expert, this rank's counterpart
        self.names: list[str] = []
        self.slots: list[tuple[int, int]] = []  # which of how many
        self.left_out: list[Any] = []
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

    def check_alike(self, exchange: Exchange) -> None:
        """An all-reduce of tables with other numbers of rows would end the job."""
        most, fewest_negated = exchange(parallel.max_over_replicas, [len(self.params), -len(self.params)])
        if most != -fewest_negated:
            raise ValueError(f"some replicas have {most} parameters, and others {-fewest_negated}")

    def column(self, values: Iterable[float]) -> Any:
        return torch.tensor(list(values), dtype=torch.float64, device="cpu")

    def copies(self) -> Any:
        """By row, how many ranks hold that very parameter."""
        return self.column(self.ranks / count for _, count in self.slots)

    def zeros(self, width: int) -> Any:
        return torch.zeros(len(self.params), width, dtype=torch.float64, device="cpu")

    def add(self, table: Any, params: Sequence[Any], rows: Any) -> Any:
        kept = [index for index, param in enumerate(params) if param in self.row_of]
        places = torch.tensor([self.row_of[params[index]] for index in kept], dtype=torch.int64, device="cpu")
        return table.index_add_(0, places, rows[kept].to(table.dtype))

    def table(self, width: int, *readings: Readings) -> Any:
        table = self.zeros(width)
        for params, rows in (stack for each in readings for stack in each.read()):
            self.add(table, params, rows)
        return table

    def marks(self, params: Iterable[Any]) -> Any:
        """A table of one column, with 1 for these."""
        table = self.zeros(1)
        table[[self.row_of[param] for param in params if param in self.row_of]] = 1
        return table

    def named(self, chosen: Any) -> list[str]:
        return list(dict.fromkeys(name for name, flag in zip(self.names, chosen.tolist()) if flag))


def joined(exchange: Exchange, *tables: Any, operation: str = "SUM") -> list[Any]:
    """Over the data-parallel group."""
    whole = exchange(parallel.reduce_over_replicas, torch.cat(tables, 1), operation)
    return list(whole.split([table.shape[1] for table in tables], 1))
