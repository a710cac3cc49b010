"""Reads what a universal checkpoint holds beside its weights, and what only its source checkpoint holds."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ...run_info import Family
from ...utils.lazy import torch
from ...utils.saved_files import Anything, read_trusted, read_untrusted, unless_unreadable
from ...utils.types import Tensor
from .. import own_partition, parallel
from ..engine import Engine
from ..optimizers.adapter import OptimizerAdapter
from . import save_load

# In these lists, torch's schedulers keep one value for each parameter group.
_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
_FRAGMENTS = "frozen_param_fragments"
_ALL_STAGES = "param_group_param_names"  # A converter that writes this has joined the stages' groups and schedulers.


@dataclass(frozen=True)
class SavedGroup:
    """A parameter group of the run that was saved."""

    names: frozenset[str]
    settings: dict[str, Any] | None  # This is None if the converter has dropped them and the source is gone.
    schedule: Any  # This is the saved state of the group's scheduler.
    place: tuple[int, int]  # These are its index among that scheduler's groups, and their number.
    is_of_loaded_file: bool  # DeepSpeed has given the engine that very scheduler's state.
    unreadable: frozenset[str] = frozenset()  # Only running code could rebuild these settings' values.


class UniversalCheckpoint:
    """A universal checkpoint that DeepSpeed has just loaded. It reads each file on demand, and asks no other rank."""

    def __init__(self, loaded_file: str) -> None:
        self._loaded_file = Path(loaded_file)
        self.folder = self._loaded_file.parent

    @cached_property
    def source(self) -> Path | None:
        """Finds the checkpoint that this one was converted from. Only a pipeline ever needs it."""
        beside = filter(save_load.is_of_pipeline, sorted(self.folder.parent.glob("*")))
        return save_load.source_of_universal(self.folder, beside)

    @cached_property
    def _model_files(self) -> dict[Path, dict[str, Any]]:
        """Reads one file for each model-parallel rank. ZeRO-3 has one for each rank, and they all say the same."""
        paths = sorted(self.folder.glob("mp_rank_*_model_states.pt"), key=lambda path: (len(path.name), path.name))
        return {path: read_trusted(path) for path in (paths if self._loaded_file in paths else [self._loaded_file])}

    @cached_property
    def _optimizer_file(self) -> dict[str, Any]:
        """This is empty if another tool has made the checkpoint of weights alone, or without the groups' names."""
        path = self.folder / "zero" / "optimizer_state.pt"
        return read_trusted(path) if path.is_file() and self._names_in(self._loaded_file) else {}

    def _names_in(self, path: Path) -> tuple[frozenset[str], ...]:
        """Returns the parameters' names by group, or under ZeRO-3 by sub-group."""
        return tuple(map(frozenset, self._model_files[path].get("param_shapes") or ()))

    def groups(self) -> list[SavedGroup]:
        """Lists the groups of all pipeline stages."""
        stages: dict[tuple[frozenset[str], ...], Path] = {}
        for path in self._model_files:  # Tensor-parallel ranks have the same names.
            stages.setdefault(self._names_in(path), path)
        recorded, is_joined = self._optimizer_file.get("param_groups") or [], _ALL_STAGES in self._optimizer_file
        found: list[SavedGroup] = []
        if not recorded:
            return found
        for stage, (parts, path) in enumerate(stages.items()):
            names = list(parts)
            if "optimizer_state_dict" in self._optimizer_file:  # Under ZeRO-3, each group lists its sub-groups.
                names = [frozenset().union(*(parts[index] for index in group["params"])) for group in recorded]
            first, count = (len(found), len(recorded)) if is_joined else (0, len(names))
            groups = recorded[first : first + len(names)] if is_joined or stage == 0 else self._source_groups(path)
            for index, own in enumerate(names):
                settings = settings_of(groups[index]) if len(groups) == len(names) else None
                is_loaded = parts == self._names_in(self._loaded_file)
                schedule = self._model_files[path].get("lr_scheduler")
                unreadable = frozenset(() if settings is None else groups[index].keys() - {*settings, "params"})
                found.append(SavedGroup(own, settings, schedule, (first + index, count), is_loaded, unreadable))
        return found

    def _source_groups(self, model_file: Path) -> list[dict[str, Any]]:
        if self.source is not None:
            with unless_unreadable():
                return save_load.first_shard(self.source, model_file.name)["base_optimizer_state"]["param_groups"]
        return []

    def step_counts(self) -> dict[str, int]:
        """Returns ZeRO-3's step counts by name. Other stages save a file for each, which DeepSpeed reads itself."""
        states = self._optimizer_file.get("optimizer_state_dict", {}).get("state", {})
        parts = self._names_in(self._loaded_file)
        return {name: int(state["step"]) for index, state in states.items() if "step" in state for name in parts[index]}

    def buffers(self, engine: Engine) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each buffer of the engine's model that was saved, with its saved value."""
        module = self._model_files[self._loaded_file].get("module")
        if module is None:
            yield from self._of_layers(engine, lambda layer: dict(layer.named_buffers()))
        else:
            own, recorded = dict(engine.model.named_buffers()), set(self._buffer_names())
            yield from ((buffer, module[name]) for name, buffer in own.items() if name in recorded and name in module)

    def _of_layers(self, engine: Engine, pick: Callable[[Any], dict[str, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
        pipeline = engine.raw.module
        for index, layer in enumerate(pipeline.forward_funcs, pipeline._local_start) if engine.is_pipeline else ():
            own = pick(layer) if hasattr(layer, "named_buffers") else {}
            saved = self._source_layer(index, engine) if own else {}
            yield from ((tensor, saved[name]) for name, tensor in own.items() if name in saved)

    def frozen_weights(self, adapter: OptimizerAdapter) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields this rank's part of each weight outside the optimizer, with its saved value.

        The converter leaves them out, but copies the model's files. Under tensor parallelism, those hold slices.
        """
        engine, held = adapter.engine, set(adapter.optimized_parameters())

        def pick(module: Any) -> dict[str, Tensor]:
            """A subclass may be quantized, with scales elsewhere. The model's file has only one rank's experts."""
            plain = ((name, it) for name, it in module.named_parameters() if type(it) is torch.nn.Parameter)
            return {name: param for name, param in plain if param not in held and not parallel.is_expert(param)}

        module = self._model_files[self._loaded_file].get("module")
        if module is None:
            yield from self._of_layers(engine, pick)
        elif adapter.family is Family.ZERO3:
            yield from self._frozen_partitions(pick(engine.model), engine)
        elif len(self._model_files) == parallel.tensor_parallel_size(engine):
            yield from ((param, module[name]) for name, param in pick(engine.model).items() if name in module)

    def _frozen_partitions(self, params: dict[str, Tensor], engine: Engine) -> Iterator[tuple[Tensor, Tensor]]:
        """Each saved rank's file has its own partition. Only those that overlap this rank's are read."""
        first, suffix = self._model_files[self._loaded_file], self._loaded_file.name.partition("_mp_rank_")[2]
        slices = len(list(self.folder.glob("zero_pp_rank_0_mp_rank_*model_states.pt")))
        if slices != parallel.tensor_parallel_size(engine):
            return
        read = cache(lambda rank: read_trusted(self.folder / f"zero_pp_rank_{rank}_mp_rank_{suffix}")[_FRAGMENTS])
        for name, param in params.items():
            if not (name in (first.get(_FRAGMENTS) or ()) and own_partition.is_partitioned(param)):
                continue
            part, size = own_partition.partition_of(param), first[_FRAGMENTS][name].numel()
            if part.values is None or first["frozen_param_shapes"][name] != part.shape:
                continue
            # A gathered copy is filled too, since the next forward would use it.
            for start, target in ((part.start, part.values), (0, param.detach().view(-1))):
                for rank in range(start // size, -(-(start + len(target)) // size)) if len(target) else ():
                    low, high = max(start, rank * size), min(start + len(target), (rank + 1) * size)
                    yield target[low - start : high - start], read(rank)[name][low - rank * size : high - rank * size]

    def lost_buffers(self) -> list[str]:
        """A pipeline saves its buffers with its layers, whose files the converter leaves behind."""
        names = self._buffer_names()
        return names if names and self._model_files[self._loaded_file].get("module") is None and not self.source else []

    def _buffer_names(self) -> list[str]:
        return list(
            dict.fromkeys(name for each in self._model_files.values() for name in each.get("buffer_names") or ())
        )

    def _source_layer(self, index: int, engine: Engine) -> dict[str, Tensor]:
        """A layer has one file for each tensor-parallel rank."""
        paths = sorted(self.source.glob(f"layer_{index:02d}-*model_states.pt")) if self.source else []
        own = parallel.tensor_parallel_rank(engine) * len(paths) // parallel.tensor_parallel_size(engine)
        return read_untrusted(paths[own]) if paths else {}


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params" and not isinstance(value, Anything)}


def names_by_master(adapter: OptimizerAdapter) -> list[frozenset[str]]:
    """Returns the parameters' names as a save would record them."""
    return list(map(frozenset, adapter.engine.raw._get_zero_param_shapes()))


def names_by_group(adapter: OptimizerAdapter) -> list[frozenset[str]]:
    parts = names_by_master(adapter)
    if adapter.family is not Family.ZERO3:
        return parts
    names: list[frozenset[str]] = [frozenset()] * len(adapter.inner.param_groups)
    for index, part in enumerate(parts):
        names[adapter.wrapper.sub_group_to_group_id[index]] |= part
    return names


def regrouped_schedule(state: Any, saved: Sequence[tuple[Any, tuple[int, int]]]) -> Any:
    """Returns a scheduler's `state` with each group's entries taken from that group's saved state and place."""
    if not all(isinstance(each, dict) for each in (state, *(other for other, _ in saved))):
        return state
    state = dict(state)
    for key in _BY_GROUP:
        if all(isinstance(other.get(key), list) and len(other[key]) == count for other, (_, count) in saved):
            state[key] = [copy.deepcopy(other[key][index]) for other, (index, _) in saved]
    if "_schedulers" in state:  # SequentialLR and ChainedScheduler nest others.
        state["_schedulers"] = [
            regrouped_schedule(part, [(other["_schedulers"][index], place) for other, place in saved])
            for index, part in enumerate(state["_schedulers"])
        ]
    return state
