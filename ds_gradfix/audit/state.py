"""Fingerprints all that a checkpoint holds. The result does not depend on the ZeRO stage or the number of replicas."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from numbers import Number
from typing import NamedTuple

from ..compat import parallel
from ..compat.checkpoints.state_dicts import has_own_state_dict
from ..compat.optimizers.adapter import OptimizerAdapter
from ..fingerprint.layout import Exchange, Layout, sums_and_midranges
from ..fingerprint.parameter_stats import label_of
from ..fingerprint.sketch import WIDTH, Readings, can_read, fingerprint, plain
from ..run_info import OptimizerKind
from ..utils.elementwise import is_per_element
from ..utils.lazy import torch
from ..utils.types import Module, Tensor

WEIGHTS, MASTERS, BUFFERS = "weights", "masters", "buffers"
STATE_KEYS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")  # SGD and Adam keep these.
STATE_DICT = "state_dict"
KINDS = (WEIGHTS, MASTERS, *STATE_KEYS, BUFFERS)
SUMMATION = 1e-5  # Two fingerprints of one tensor differ by less, though they add its numbers in another order.
_DTYPES = ("float32", "float16", "bfloat16")  # Any other dtype counts as fp32, which the fingerprint is in.


class TensorFingerprint(NamedTuple):
    dtype: str
    values: list[float]  # These are WIDTH linear numbers and the sum of squares.


StateFingerprints = dict[str, dict[str, TensorFingerprint]]  # The keys are one of KINDS, and then a tensor's label.


class _Part(NamedTuple):
    param: Tensor
    values: Tensor | None  # It is None if they cannot be read.
    start: int
    is_replicated: bool


def take_state(
    exchange: Exchange, adapter: OptimizerAdapter, params: Mapping[Tensor, str], as_saved: bool = False
) -> StateFingerprints:
    """Only the first rank's result is whole.

    Where replicas differ, `as_saved` takes the first, and else the middle between the extremes. A mean would hide one
    wrong replica among many.
    """
    engine = adapter.engine
    layout = Layout(engine, params)
    layout.require_same_rows(exchange)
    holders = {param for param in layout.row_of if not as_saved or parallel.is_first_copy(engine, param)}
    tables = []
    for parts in _parts_by_kind(adapter, params):
        present = (
            (part, plain(part.values)) for part in parts if part.values is not None and part.param in layout.row_of
        )
        readable = [(part, values) for part, values in present if can_read(values)]
        taken = ((part, values) for part, values in readable if part.param in holders or not part.is_replicated)
        readings = Readings((part.param, fingerprint(values, part.start)) for part, values in taken)
        copied = layout.marks(part.param for part, _ in readable if part.is_replicated and not as_saved)
        unread = layout.marks({part.param for part in parts} - {part.param for part, _ in readable})
        dtypes = [layout.marks(part.param for part, it in readable if _dtype_of(it) == name) for name in _DTYPES]
        tables.append(torch.cat([layout.table(WIDTH + 1, readings.read()), unread, copied, *dtypes], 1))

    labels = [label_of(engine, name, slot) for name, slot in zip(layout.names, layout.slots)]
    own: StateFingerprints = {**{kind: {} for kind in KINDS}, BUFFERS: _buffers(adapter)}
    joined = sums_and_midranges(exchange, torch.cat(tables, 1), layout.marks(layout.row_of))
    for kind, sums, midranges in zip(KINDS, *(each.chunk(len(tables), 1) for each in joined)):
        for label, row, middle in zip(labels, sums.tolist(), midranges.tolist()):
            is_unread, is_copied, *counts = row[WIDTH + 1 :]
            if any(counts) and not is_unread:
                values = (middle if is_copied else row)[: WIDTH + 1]
                own[kind][label] = TensorFingerprint(_DTYPES[counts.index(max(counts))], values)
    stages = exchange(parallel.gather_over_model, own)
    return {kind: {label: each for stage in stages for label, each in stage[kind].items()} for kind in KINDS}


def left_out(adapter: OptimizerAdapter) -> list[str]:
    """Return the kinds, and the optimizer's state keys, of which this rank holds a tensor with no fingerprint."""
    weights = (adapter.own_weight(param)[0] for param in adapter.engine.model.parameters())
    kinds = {WEIGHTS for each in weights if each is None or not can_read(plain(each))}
    kinds.update(MASTERS for piece in adapter.master_slices if adapter.is_on_disk(piece))
    if has_own_state_dict(adapter):
        kinds.add(STATE_DICT)
    for master in adapter.masters():
        for inner in adapter.inner_optimizers:
            for key, value in (getattr(inner, "state", {}).get(master) or {}).items():
                is_count = value.numel() <= 1 if torch.is_tensor(value) else value is None or isinstance(value, Number)
                if not (
                    is_count or (adapter.kind is OptimizerKind.ORDINARY and _is_readable_state(key, value, master))
                ):
                    kinds.add(str(key))
    return sorted(kinds)


def _is_readable_state(key: object, value: Tensor, master: Tensor) -> bool:
    usable = key in STATE_KEYS and is_per_element(value, master) and can_read(value)
    return usable and not value.is_sparse and value.is_floating_point()


def _parts_by_kind(adapter: OptimizerAdapter, params: Mapping[Tensor, str]) -> list[list[_Part]]:
    shared = not adapter.partitioned
    # 0/1 Adam lets the replicas drift, and a 1-bit optimizer or Muon keeps state that is a rank's own.
    drifts, ordinary = adapter.kind is OptimizerKind.ZERO_ONE, adapter.kind is OptimizerKind.ORDINARY
    weights = [] if drifts else [_Part(param, *adapter.own_weight(param)) for param in params]
    masters: list[_Part] = []
    states: dict[str, list[_Part]] = {key: [] for key in STATE_KEYS}
    for piece in () if drifts else adapter.master_slices:
        on_disk = adapter.is_on_disk(piece)
        if piece.master is not piece.param:
            masters.append(_Part(piece.param, None if on_disk else piece.of(piece.master), piece.param_start, shared))
        for inner in adapter.inner_optimizers if ordinary else ():
            for key, value in (getattr(inner, "state", {}).get(piece.master) or {}).items():
                if key in states and (on_disk or is_per_element(value, piece.master)):
                    usable = not on_disk and _is_readable_state(key, value, piece.master)
                    states[key].append(
                        _Part(piece.param, piece.of(value) if usable else None, piece.param_start, shared)
                    )
    return [weights, masters, *states.values()]


def _buffers(adapter: OptimizerAdapter) -> dict[str, TensorFingerprint]:
    """Each replica may have statistics, and even buffers, of its own. A checkpoint holds the first one's."""
    first = parallel.data_parallel_rank(adapter.engine) == 0
    names = dict(_saved_buffers(adapter.engine.model)) if first else {}
    return {
        label_of(adapter.engine, names[buffer]): TensorFingerprint(_dtype_of(buffer), values)
        for buffers, rows in Readings((each, fingerprint(each)) for each in names if can_read(each)).read()
        for buffer, values in zip(buffers, rows.tolist())
    }


def _saved_buffers(model: Module) -> Iterator[tuple[Tensor, str]]:
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in getattr(module, "_non_persistent_buffers_set", ()):
                yield buffer, f"{prefix}.{name}".lstrip(".")


def _dtype_of(tensor: Tensor) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    return name if name in _DTYPES else _DTYPES[0]
