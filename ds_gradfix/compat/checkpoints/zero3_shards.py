"""Reads this rank's part of each weight from the shards of a ZeRO-3 checkpoint, without asking another rank."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import GradfixError
from ...utils.saved_files import read_trusted
from ...utils.shadow import shadowed
from ...utils.types import Tensor
from ..engine import Engine
from ..optimizers.adapter import OptimizerAdapter


class _Place(NamedTuple):
    """Says where in its shard each saved rank has its part of a weight."""

    size: int  # Each part has this size, since the last one is padded.
    sub_group: int | None  # This is None for a frozen weight, which is in the model's file.
    start: int = 0


class _Shards:
    """The files of all data-parallel ranks that have saved. One is opened only if this rank needs a part of it."""

    def __init__(self, model_file: Path, record: Mapping[str, Any]) -> None:
        self._model_file, self._ranks = model_file, int(record["dp_world_size"])
        self._files: dict[tuple[int, str], Any] = {}
        self.shapes: dict[str, Sequence[int]] = dict(record.get("frozen_param_shapes") or {})
        self.places = {name: _Place(self._size_of(shape), None) for name, shape in self.shapes.items()}
        self.ties: Mapping[str, str] = record.get("shared_params") or {}  # A tied weight is saved under one name.
        self._totals: list[int] = []
        for index, shapes in enumerate(record.get("param_shapes") or ()):
            start = 0
            for name, shape in shapes.items():
                self.shapes[name], self.places[name] = shape, _Place(self._size_of(shape), index, start)
                start += self._size_of(shape)
            self._totals.append(start)

    def _size_of(self, shape: Sequence[int]) -> int:
        return -(-math.prod(shape) // self._ranks)

    def pieces(self, name: str, first: int, length: int) -> list[Tensor] | None:
        """Returns these elements of the flattened weight in order, or None if a file with some of them is missing."""
        size, found = self.places[name].size, []
        for rank in range(first // size, (first + length - 1) // size + 1):
            if (part := self._part(name, rank)) is None:
                return None
            found.append(part[max(0, first - rank * size) : first + length - rank * size])
        return found

    def _part(self, name: str, rank: int) -> Tensor | None:
        size, sub_group, start = self.places[name]
        if sub_group is None:
            part = self._file(rank, "model").get("frozen_param_fragments", {}).get(name)
            return part if part is not None and part.numel() == size else None
        masters = self._file(rank, "optim").get("optimizer_state_dict", {}).get("fp32_flat_groups", ())
        # With NVMe offload they are empty, and experts may be shared out over other ranks.
        is_usable = sub_group < len(masters) and masters[sub_group].numel() == self._totals[sub_group]
        return masters[sub_group].detach()[start : start + size] if is_usable else None

    def _file(self, rank: int, kind: str) -> Any:
        """A missing file reads as empty."""
        if (rank, kind) not in self._files:
            name = re.sub(r"^zero_pp_rank_\d+(.*)model", rf"zero_pp_rank_{rank}\g<1>{kind}", self._model_file.name)
            paths = [self._model_file.with_name(prefix + name) for prefix in ("", "bf16_")]
            self._files[rank, kind] = next((read_trusted(path) for path in paths if path.is_file()), {})
        return self._files[rank, kind]


def after_model_file(engine: Engine, then: Callable[[Path, Mapping[str, Any]], None]) -> AbstractContextManager[None]:
    """Makes a load call `then` with the model's file and its entries, while every weight is still partitioned.

    The load leaves the optimizer's files alone. Before 0.13, it would take the optimizer state from them.
    """
    load_model_file = engine.raw._load_checkpoint

    def load(*args: Any, **kwargs: Any) -> Any:
        path, record = load_model_file(*args, **kwargs)
        if path is not None:
            then(Path(path), record)
        return path, record

    return shadowed(engine.raw, _load_checkpoint=load, _load_zero_checkpoint=lambda *args, **kwargs: False)


def load_own_parts(adapter: OptimizerAdapter, model_file: Path, record: Mapping[str, Any]) -> list[str]:
    """Fills the model's partitions. If some weights are out of reach, it loads none and returns their names."""
    shards = _Shards(model_file, record)
    wanted = list(_own_parts(adapter, shards))
    if missing := [name for name, found in wanted if found is None]:
        return missing
    for part, pieces in (found for _, found in wanted if found is not None):
        start = 0
        for piece in pieces:
            part.data[start : start + piece.numel()].copy_(piece)
            start += piece.numel()
    return []


def _own_parts(adapter: OptimizerAdapter, shards: _Shards) -> Iterator[tuple[str, tuple[Tensor, list[Tensor]] | None]]:
    """Yields each weight's name with this rank's part and its saved pieces, or with None if either is lacking."""
    for param, own_name in adapter.engine.raw.param_names.items():
        name = own_name if own_name in shards.places else shards.ties.get(own_name, "")
        # DeepSpeed itself loads a weight that was frozen and still is.
        if name not in shards.places or not (param.requires_grad or shards.places[name].sub_group is not None):
            continue
        saved, own = tuple(shards.shapes[name]), tuple(getattr(param, "ds_shape", param.shape))
        if saved != own:
            raise GradfixError(f"{name} has the shape {saved} in the checkpoint, and {own} in the model.")
        part, first, _ = adapter.own_weight(param)
        if part is None or not part.is_floating_point():  # It is on disk, or quantized.
            yield name, None
        elif part.numel():
            pieces = shards.pieces(name, first, part.numel())
            yield name, None if pieces is None else (part.view(-1), pieces)
