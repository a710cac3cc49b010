"""Fingerprints of all that a checkpoint holds, by name, and the same in every layout over data-parallel ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

from ..compat import parallel
from ..compat.checkpoints.state_dicts import has_own_state_dict
from ..compat.optimizers.adapter import OptimizerAdapter
from ..fingerprint.layout import Exchange, Layout, joined
from ..fingerprint.sketch import WIDTH, Readings, can_read, fingerprint
from ..run_info import OptimizerKind
from ..utils.elementwise import is_per_element
from ..utils.lazy import torch
from .checks.prediction import STATE_KEYS

WEIGHTS, MASTERS, BUFFERS = "weights", "masters", "buffers"
STATE_DICT = "state_dict"
KINDS = (WEIGHTS, MASTERS, *STATE_KEYS, BUFFERS)
_DTYPES = ("float32", "float16", "bfloat16")  # by their fineness; any other is as fine as the fingerprint


class Print(NamedTuple):
    dtype: str
    values: list[float]  # WIDTH numbers, and the sum of squares


State = dict[str, dict[str, Print]]  # by kind, and by name with any "@" for its place among model-parallel ranks
_Part = tuple[Any, Any, int, bool]  # the parameter, values, their start, and whether all replicas have them


def take_state(
    exchange: Exchange, adapter: OptimizerAdapter, params: Mapping[Any, str], as_saved: bool = False
) -> State:
    """Only the first rank's is whole. Of replicas that differ, a save holds the first, and else their mean counts."""
    engine = adapter.engine
    layout = Layout(engine, params)
    layout.check_alike(exchange)
    is_first = layout.marks(param for param in layout.row_of if parallel.is_first_copy(engine, param))
    tables, share = [], is_first if as_saved else 1 / layout.copies().unsqueeze(1)
    for parts in _parts_by_kind(adapter, params):
        readable = [part for part in parts if part[1] is not None and can_read(part[1]) and part[0] in layout.row_of]
        table = layout.table(WIDTH + 1, Readings((key, fingerprint(it, start)) for key, it, start, _ in readable))
        shared = layout.marks(key for key, _, _, is_shared in readable if is_shared)
        unread = layout.marks({part[0] for part in parts} - {part[0] for part in readable})
        dtypes = [layout.marks(key for key, it, _, _ in readable if _dtype_of(it) == name) for name in _DTYPES]
        tables.append(torch.cat([table * share.where(shared > 0, 1.0), unread, *dtypes], 1))

    labels = [_label(adapter, name, slot) for name, slot in zip(layout.names, layout.slots)]
    own: State = {**{kind: {} for kind in KINDS}, BUFFERS: _buffers(adapter)}
    for kind, table in zip(KINDS, joined(exchange, *tables)):
        for label, row in zip(labels, table.tolist()):
            values, unread, dtypes = row[: WIDTH + 1], row[WIDTH + 1], row[WIDTH + 2 :]
            if any(dtypes) and not unread:
                own[kind][label] = Print(_DTYPES[dtypes.index(max(dtypes))], values)
    stages = exchange(parallel.gather_over_model, own)
    return {kind: {label: each for stage in stages for label, each in stage[kind].items()} for kind in KINDS}


def left_out(adapter: OptimizerAdapter) -> list[str]:
    """The kinds of which this rank holds something that has no fingerprint. An optimizer's state goes by its key."""
    weights = (adapter.own_weight(param)[0] for param in adapter.engine.model.parameters())
    kinds = {WEIGHTS for each in weights if each is None or not can_read(each)}
    kinds.update(MASTERS for piece in adapter.master_slices if adapter.is_on_disk(piece))
    if has_own_state_dict(adapter):
        kinds.add(STATE_DICT)
    for master in adapter.masters():
        for inner in adapter.inner_optimizers:
            for key, value in (getattr(inner, "state", {}).get(master) or {}).items():
                is_count = value.numel() <= 1 if torch.is_tensor(value) else value is None or isinstance(value, Number)
                if not (is_count or (adapter.kind is OptimizerKind.ORDINARY and _is_moment(key, value, master))):
                    kinds.add(str(key))
    return sorted(kinds)


def _is_moment(key: Any, value: Any, master: Any) -> bool:
    usable = key in STATE_KEYS and is_per_element(value, master) and can_read(value)
    return usable and not value.is_sparse and value.is_floating_point()


def _parts_by_kind(adapter: OptimizerAdapter, params: Mapping[Any, str]) -> list[list[_Part]]:
    shared = not adapter.partitioned
    # 0/1 Adam lets the replicas drift, and a 1-bit optimizer or Muon keeps state that is a rank's own.
    drifts, ordinary = adapter.kind is OptimizerKind.ZERO_ONE, adapter.kind is OptimizerKind.ORDINARY
    weights = [] if drifts else [(param, *adapter.own_weight(param)) for param in params]
    masters: list[_Part] = []
    moments: dict[str, list[_Part]] = {key: [] for key in STATE_KEYS}
    for piece in () if drifts else adapter.master_slices:
        on_disk = adapter.is_on_disk(piece)
        if piece.master is not piece.param:
            masters.append((piece.param, None if on_disk else piece.of(piece.master), piece.param_start, shared))
        for inner in adapter.inner_optimizers if ordinary else ():
            for key, value in (getattr(inner, "state", {}).get(piece.master) or {}).items():
                if key in moments and (on_disk or is_per_element(value, piece.master)):
                    usable = not on_disk and _is_moment(key, value, piece.master)
                    moments[key].append((piece.param, piece.of(value) if usable else None, piece.param_start, shared))
    return [weights, masters, *moments.values()]


def _buffers(adapter: OptimizerAdapter) -> dict[str, Print]:
    """Each replica may have statistics, and even buffers, of its own. A checkpoint holds the first one's."""
    first = parallel.data_parallel_rank(adapter.engine) == 0
    names = dict(_saved_buffers(adapter.engine.model)) if first else {}
    return {
        _label(adapter, names[buffer], (0, 1)): Print(_dtype_of(buffer), values)
        for buffers, rows in Readings((each, fingerprint(each)) for each in names if can_read(each)).read()
        for buffer, values in zip(buffers, rows.tolist())
    }


def _saved_buffers(model: Any) -> Iterator[tuple[Any, str]]:
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in getattr(module, "_non_persistent_buffers_set", ()):
                yield buffer, f"{prefix}.{name}".lstrip(".")


def _dtype_of(tensor: Any) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    return name if name in _DTYPES else _DTYPES[0]


def _label(adapter: OptimizerAdapter, name: str, slot: tuple[int, int]) -> str:
    engine = adapter.engine
    places = {"tensor": (parallel.tensor_parallel_rank(engine), parallel.tensor_parallel_size(engine)), "expert": slot}
    place = "".join(f"@{kind}{rank}/{size}" for kind, (rank, size) in places.items() if size > 1)
    return name.replace("_orig_mod.", "") + place  # torch.compile wraps a module under that name
