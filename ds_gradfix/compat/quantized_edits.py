"""Notices an edit through GatheredParameters that the next step would undo, under ZeRO-3 with quantized weights.

A difference from the master weights does not prove one, since such a gather can write the quantization's error back.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from ..run_info import Feature
from ..utils.tensors import checksum, differs_once_rounded
from ..utils.types import Tensor
from . import parallel
from .optimizers.adapter import OptimizerAdapter

# For each engine and each parameter's id, it holds a checksum from every entry and exit since the last step.
_logs: weakref.WeakKeyDictionary[Any, dict[int, list[Tensor]]] = weakref.WeakKeyDictionary()


def watch(adapter: OptimizerAdapter) -> None:
    _logs[adapter.engine.raw] = {}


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
    if not (log := _logs.get(adapter.engine.raw)):
        return
    written = {key for key, checksums in log.items() if checksums[0] != checksums[-1]}
    log.clear()
    pieces = (each for each in adapter.master_slices if id(each.param) in written and each.length)
    pairs = ((each.of(each.master), adapter.weight_of(each)) for each in pieces if not adapter.is_on_disk(each))
    is_lost = any(weight is not None and differs_once_rounded(master, weight) for master, weight in pairs)
    if parallel.on_any_replica(adapter.engine, is_lost):
        adapter.engine.features.add(Feature.WEIGHT_EDIT)
