"""Notices an edit of the weights that the next step would undo, under ZeRO-3 with quantized weights.

A difference from the master weights does not prove one, since such a gather can write the quantization's error back.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container
from typing import Any

from ..run_info import Feature
from ..utils.lazy import torch
from ..utils.rounding import is_close, rounding_tolerance, typical_size
from ..utils.tensors import checksum, differs_once_rounded
from ..utils.types import Tensor
from . import parallel
from .optimizers import master_weights
from .optimizers.adapter import OptimizerAdapter

# For each engine and each parameter's id, it holds a checksum from every entry and exit since the last step.
_logs: weakref.WeakKeyDictionary[Any, dict[int, list[Tensor]]] = weakref.WeakKeyDictionary()
# For each engine, it holds the partitions' counts of writes, and each gathered weight with a copy of it.
_at_rest: weakref.WeakKeyDictionary[Any, tuple[list[int], dict[Tensor, tuple[Tensor, Tensor]]]]
_at_rest = weakref.WeakKeyDictionary()


def _versions(adapter: OptimizerAdapter) -> list[int]:
    params: list[Any] = adapter.parameters()
    return [param.ds_tensor._version for param in params]


def watch(adapter: OptimizerAdapter) -> None:
    """Call it after the build, each step and each load, since what those write is no edit."""
    _logs.setdefault(adapter.engine.raw, {})
    gathered = {param: (whole, whole.clone()) for param, whole in adapter.gathered_weights().items()}
    _at_rest[adapter.engine.raw] = _versions(adapter), gathered


def _is_edited_directly(adapter: OptimizerAdapter, in_blocks: Container[int]) -> bool:
    """Looks for a write outside GatheredParameters: to a weight that stays gathered, or to a placeholder."""
    versions, gathered = _at_rest[adapter.engine.raw]
    in_use = {param for param, (whole, _) in gathered.items() if param.data_ptr() == whole.data_ptr()}
    kept = [pair for param, pair in gathered.items() if param in in_use and id(param) not in in_blocks]
    is_same = not kept or torch.equal(*(torch.cat([each.flatten() for each in side]) for side in zip(*kept)))
    # Adding something and taking it off again leaves an error, which is no edit.
    if not (is_same or all(is_close(now, old, rounding_tolerance(now), typical_size(old)).all() for now, old in kept)):
        return True
    counts = zip(adapter.parameters(), versions, _versions(adapter))
    written = {id(param) for param, before, now in counts if before != now and id(param) not in in_blocks}
    return bool(written) and _differs(adapter, written - set(map(id, master_weights.set_by_script(adapter))))


def _differs(adapter: OptimizerAdapter, written: Container[int]) -> bool:
    pieces = (each for each in adapter.master_slices if id(each.param) in written and each.length)
    pairs = ((each.of(each.master), adapter.weight_of(each)) for each in pieces if not adapter.is_on_disk(each))
    return any(weight is not None and differs_once_rounded(master, weight) for master, weight in pairs)


def noting_checksums(original: Callable[..., object], dispatch: object) -> Callable[..., object]:
    def enter_or_exit(gather: Any, *error: object) -> object:
        may_write = _logs and gather.enabled and gather.src_rank is not None
        params = [param for param in gather.params if param.requires_grad] if may_write else []
        before = [param.data for param in params]  # The exit broadcasts the edit into these, and then drops them.
        result = original(gather, *error)
        for param, whole in zip(params, before):
            for log in _logs.values():
                log.setdefault(id(param), []).append(checksum(whole if error else param))
        return result

    return enter_or_exit


def note_feature(adapter: OptimizerAdapter) -> None:
    """Call it just before a step. All ranks have made the same gathers, so all or none take the vote."""
    log = _logs[adapter.engine.raw]
    written = {key for key, checksums in log.items() if checksums[0] != checksums[-1]}
    is_lost = _is_edited_directly(adapter, log) or (bool(written) and _differs(adapter, written))
    if parallel.on_any_replica(adapter.engine, is_lost) if log else is_lost:
        adapter.engine.features.add(Feature.WEIGHT_EDIT)
    log.clear()
