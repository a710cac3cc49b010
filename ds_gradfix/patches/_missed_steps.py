"""Keeps the steps that each parameter has missed true to the optimizer's state: at a restart, a save and a load.

They are saved beside a checkpoint. DeepSpeed's own files stay as they are.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Hashable
from typing import Any

from ..compat import parallel
from ..compat.checkpoints import save_load
from ..compat.hooks.calls import Load, Save
from ..compat.hooks.loop_calls import OfOptimizer
from ..compat.optimizers.adapter import OptimizerAdapter
from ..utils.buffers import is_writable
from ..utils.lazy import torch
from ..utils.side_files import discard, read_beside, write_beside
from ..utils.tensors import checksum, read_numbers
from ..utils.types import Tensor

FILE = "ds_gradfix_missed.json"
_MOST_COPIES = 256
_SAMPLE = 2**16  # So many elements of each tensor tell one state from another.


class LastCounts:
    """Each master's step count as a step or a load has left it. A script that restarts the state lowers or drops it."""

    def __init__(self) -> None:
        self._seen: list[tuple[Any, int, Any]] = []  # Each is the count, its version, and a copy of it.
        self._missed: dict[Tensor, int] = {}
        self._steps_since_miss: dict[Tensor, int] = {}
        # Each is the signature of a state that state_dict() has given out, and the missed steps of that time.
        self.copies: deque[tuple[Hashable, Counter[Tensor]]] = deque(maxlen=_MOST_COPIES)

    def note(self, adapter: OptimizerAdapter) -> None:
        counts = _counts(adapter) if adapter.usage.missed else []
        self._seen = [(it, it._version, it.clone()) if torch.is_tensor(it) else (it, 0, it) for it in counts]
        before, since, self._missed = self._missed, self._steps_since_miss, dict(adapter.usage.missed)
        taken = not adapter.step.skipped
        self._steps_since_miss = {
            it: since[it] + taken if before.get(it) == lag else 0 for it, lag in self._missed.items()
        }

    def valid_lags(self, adapter: OptimizerAdapter) -> Counter[Tensor]:
        """Returns the missed steps. Where the state was restarted or rolled back, any undone step may have been one."""
        missed = adapter.usage.missed
        if not missed:
            return missed
        for index, count in enumerate(_counts(adapter)):
            if count is None or (index < len(self._seen) and _has_fallen(count, *self._seen[index])):
                undone = math.inf if count is None or not count else int(self._seen[index][2]) - int(count)
                lost = {it: undone - self._steps_since_miss.get(it, 0) for it in adapter.parameter_groups()[index]}
                missed = missed - Counter({it: int(min(steps, missed[it])) for it, steps in lost.items() if steps > 0})
        return missed


def _counts(adapter: OptimizerAdapter) -> list[Any]:
    states = [getattr(inner, "state", {}) for inner in adapter.inner_optimizers]
    masters = adapter.masters() if adapter.has_flat_masters else []
    return [next((it[master]["step"] for it in states if "step" in it.get(master, ())), None) for master in masters]


def _has_fallen(count: Any, seen: Any, version: int, value: Any) -> bool:
    """A count on a GPU is read only if something has written to it."""
    if count is seen and torch.is_tensor(count) and not count.is_cpu and count._version == version:
        return False
    return value is not None and float(count) < float(value)


def _signature(adapter: OptimizerAdapter) -> Hashable:
    """A state dict has no place for the missed steps that stock would leave alone, so its values identify it."""
    states = (each for inner in adapter.inner_optimizers for each in inner.state.values() if isinstance(each, dict))
    values = [each for state in states for each in state.values()]
    flat = (each.detach().view(-1) for each in values if is_writable(each) and each.is_contiguous())
    sums = read_numbers([checksum(each[:: len(each) // _SAMPLE + 1].clone()) for each in flat])
    return tuple(sorted(sums + [each for each in values if isinstance(each, int)]))


def remember_counts(copy: OfOptimizer, adapter: OptimizerAdapter) -> object:
    if copy.is_for_engine:
        last = copy.memory(LastCounts)
        last.copies.append((_signature(adapter), Counter(last.valid_lags(adapter))))
    return copy.proceed()


def recall_counts(replace: OfOptimizer, adapter: OptimizerAdapter) -> object:
    result, last = replace.proceed(), replace.memory(LastCounts)
    if replace.is_for_engine and (missed := dict(last.copies).get(_signature(adapter))) is not None:
        adapter.usage.missed = Counter(missed)
        adapter.usage.recalls += 1
        last.note(adapter)
    return result


def save_counts(save: Save, adapter: OptimizerAdapter) -> object:
    """It writes first, so that DeepSpeed's barrier and its `latest` come after the file."""
    engine, missed = adapter.engine, save.memory(LastCounts).valid_lags(adapter)
    own = {name: missed[param] for name, param in engine.model.named_parameters() if param in missed}
    counts = {name: count for part in parallel.gather_over_model(engine, own) for name, count in part.items()}
    if save_load.is_first_on_its_disk(engine):
        path = save_load.folder_of_save(save, engine) / FILE
        discard(path)
        if counts:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_beside(path, {"step": engine.steps_taken, "missed": counts})
    return save.proceed()


def load_counts(load: Load, adapter: OptimizerAdapter) -> object:
    result = load.proceed()
    folder, engine = save_load.folder_of_load(load, result), adapter.engine
    if folder is not None and load.with_optimizer and not load.module_only:
        consequence = "so every parameter goes on with its flat buffer's step count"
        step, counts = read_beside(save_load.side_file(folder, FILE), _checked, consequence) or (None, {})
        # Stock may have overwritten the checkpoint, and left the file.
        named = engine.model.named_parameters() if step == engine.steps_taken else ()
        adapter.usage.missed = Counter({param: counts[name] for name, param in named if counts.get(name)})
        load.memory(LastCounts).note(adapter)
    return result


def _checked(content: dict[str, Any]) -> tuple[int, dict[str, int]]:
    if not all(type(count) is int and 0 <= count < 2**53 for count in (content["step"], *content["missed"].values())):
        raise ValueError("its counts are not whole numbers from 0")
    return content["step"], content["missed"]
