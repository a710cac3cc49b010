"""Measures each parameter's gradient, weight and update on this rank's parts, and adds them up over the ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from ..compat import parallel
from ..compat.engine import Engine
from ..compat.optimizers.adapter import MasterSlice, OptimizerAdapter
from ..step import Gradient
from ..utils.lazy import torch
from ..utils.tensors import chunks
from ..utils.types import Tensor
from .layout import Exchange, Layout, all_reduce_tables, host_vector
from .sketch import WIDTH, Readings, can_read, fingerprint

KINDS = ("gradient", "weight", "update")
_KEPT_ON_DEVICE = 2**27  # The copy of a master weight with more elements waits in host memory.
_HOST_CHUNK = 2**18  # The fp32 copy of this many elements stays in the CPU's cache.

Rows = dict[str, dict[str, list[float]]]  # The keys are a parameter's label, and then one of KINDS.


class Measure(NamedTuple):
    """Reduces a tensor to `width` numbers. The last is the sum of squares, and any others are linear."""

    width: int
    of: Callable[[Tensor, int], Tensor]  # It takes a part of a parameter, and where that starts.


def _squares(tensor: Tensor, start: int) -> Tensor:
    flat = (part.reshape(-1) for part in chunks(tensor.detach()))
    parts = (piece.float() for part in flat for piece in (part.split(_HOST_CHUNK) if part.is_cpu else [part]))
    return torch.stack([part.dot(part) for part in parts]).sum().view(1)


SQUARES, FINGERPRINTS = Measure(1, _squares), Measure(WIDTH + 1, fingerprint)


class ParameterStats:
    """Collects the measurements of one step. They stay on the device until `readings` is called."""

    def __init__(self, measure: Measure) -> None:
        self.measure = measure
        self._taken: dict[str, list[tuple[Readings, float]]] = {kind: [] for kind in KINDS}
        self._before: list[tuple[MasterSlice, Tensor]] = []

    def take(self, kind: str, parts: Iterable[Gradient], factor: float = 1.0) -> None:
        readable = (part for part in parts if can_read(part.values) and part.values.numel())
        self._taken[kind].append((Readings((key, self.measure.of(it, start)) for key, it, start in readable), factor))

    def take_weights(self, pieces: Iterable[MasterSlice]) -> None:
        self.take("weight", (Gradient(piece.param, piece.of(piece.master), piece.param_start) for piece in pieces))

    def before_update(self, pieces: Iterable[MasterSlice]) -> None:
        for piece in (each for each in pieces if can_read(each.master) and each.master.grad is not None):
            part = piece.of(piece.master)
            device = part.device if piece.master.numel() <= _KEPT_ON_DEVICE else "cpu"
            self._before.append((piece, part.to(device, copy=True)))

    def after_update(self) -> None:
        def changes() -> Iterator[Gradient]:
            while self._before:
                piece, before = self._before.pop()
                after = piece.of(piece.master)
                yield Gradient(piece.param, before.to(after.device).sub_(after), piece.param_start)

        self.take("update", changes(), factor=-1.0)

    def readings(self, kind: str) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Yield parameters and their rows on the host, scaled by the factor that `take` was given."""
        for readings, factor in self._taken[kind]:
            factors = host_vector([*[factor] * (self.measure.width - 1), factor**2])
            yield from ((params, rows * factors) for params, rows in readings.read())


def stepped_slices(adapter: OptimizerAdapter) -> list[MasterSlice]:
    """Return the slices that the user's optimizer is about to update. Call this inside its step."""
    stepping = adapter.learning_rates()
    return [piece for piece in adapter.master_slices if piece.master in stepping and piece.length]


def join(
    exchange: Exchange,
    adapter: OptimizerAdapter,
    names: Mapping[Tensor, str],
    stats: ParameterStats,
    sharded_gradients: bool,
) -> Rows:
    """Return the whole model's measurements, the same on every rank."""
    engine, optimized = adapter.engine, set(adapter.optimized_parameters())
    layout = Layout(engine, {param: name for param, name in names.items() if param in optimized})
    layout.require_same_rows(exchange)
    tables = []
    for kind in KINDS:
        table = layout.table(stats.measure.width, stats.readings(kind))
        is_sharded = sharded_gradients if kind == "gradient" else adapter.partitioned
        tables.append(table if is_sharded else table / layout.copies())
    by_kind = [table.tolist() for table in all_reduce_tables(exchange, *tables)]
    own = {
        label_of(engine, name, slot, parallel.counts_in_norm(param, tensor_rank=1)): dict(zip(KINDS, rows))
        for param, name, slot, *rows in zip(layout.params, layout.names, layout.slots, *by_kind)
        if parallel.counts_here(engine, param)
    }
    is_split = len(parallel.spanning_groups(engine)) > adapter.has_replicas
    stages = exchange(parallel.gather_over_model, own) if is_split else [own]
    return {label: row for stage in stages for label, row in stage.items()}


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")  # torch.compile wraps a module under that name.


def label_of(engine: Engine, name: str, slot: tuple[int, int] = (0, 1), per_tensor_rank: bool = True) -> str:
    """Return the name, with "@tensor1/2" or "@expert0/4" added for a model-parallel part."""
    size = parallel.tensor_parallel_size(engine) if per_tensor_rank else 1
    places = {"tensor": (parallel.tensor_parallel_rank(engine), size), "expert": slot}
    return plain_name(name) + "".join(f"@{kind}{rank}/{size}" for kind, (rank, size) in places.items() if size > 1)


def norms_by_name(rows: Rows, kind: str) -> dict[str, float]:
    """Return each parameter's norm, over all its model-parallel parts."""
    squares: dict[str, float] = {}
    for label, row in rows.items():
        name = label.partition("@")[0]
        squares[name] = squares.get(name, 0.0) + row[kind][-1]
    return {name: square**0.5 for name, square in squares.items()}
