"""What the files of a checkpoint hold, as far as their pickles tell. This imports neither torch nor DeepSpeed."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ...utils.stored_tensors import StoredTensor, Tensors, read_pickle, reading, tensors_in

_RANK = re.compile(r"zero_pp_rank_(\d+)_")
_STATE = re.compile(r".*\.state\.(\d+)\.(\w+)")
_OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict")


class Checkpoint:
    """One tag's folder, which is known by its first model file."""

    def __init__(self, first_file: Path) -> None:
        self.folder = first_file.parent
        self.files = sorted(self.folder.glob("*_states.pt"))
        self._is_partitioned = bool(_RANK.search(first_file.name))
        state = read_pickle(first_file)
        with reading(first_file, "a checkpoint of DeepSpeed's"):
            self.ranks = int(state.get("dp_world_size") or 1)
            # ZeRO lists the parameters that it steps, in the order of its flat buffers.
            self.stepped = {name: shape for group in state.get("param_shapes") or () for name, shape in group.items()}
            self._frozen = state.get("frozen_param_shapes") or {}
            whole = {name: each for name, each in tensors_in(state.get("module")).items() if each and each.numel}
            shapes = {**{name: each.shape for name, each in whole.items()}, **self._frozen, **self.stepped}
            self.shapes = {str(name): tuple(map(int, shape)) for name, shape in shapes.items()}
            owners: dict[StoredTensor, str] = {}
            tied = {name: owners.setdefault(each, name) for name, each in whole.items()}
            self.tied = {str(a): str(b) for a, b in {**tied, **(state.get("shared_params") or {})}.items() if a != b}

    def absent_shards(self) -> int:
        """Count the ranks whose share of ZeRO's state is not in the folder."""
        present = {found[1] for path in self.files if "_optim_" in path.name and (found := _RANK.search(path.name))}
        return max(0, self.ranks - len(present)) if self.stepped else 0

    def tensors_of(self, path: Path) -> Iterator[tuple[str, StoredTensor | None]]:
        """Yield the weights and the optimizer's state, by name. Under ZeRO-3 these are one rank's parts.

        The script's own entries are left out, and so is the padding, which some releases never initialise.
        """
        state, rank = read_pickle(path), int(found[1]) if (found := _RANK.search(path.name)) else 0
        with reading(path, "a checkpoint of DeepSpeed's"):
            if path.name.startswith(("layer_", "expert_")):  # These hold nothing but a state dict.
                yield from tensors_in(state).items()
                return
            yield from tensors_in(state.get("module")).items()
            for name, part in tensors_in(state.get("frozen_param_fragments")).items() if self._is_partitioned else ():
                yield name, part and self._unpadded(name, part, rank)
            kept = tensors_in({key: state.get(key) for key in _OPTIMIZER_KEYS})
            yield from self._by_parameter(kept, rank)
            yield from kept.items()

    def _by_parameter(self, kept: Tensors, rank: int) -> Iterator[tuple[str, StoredTensor]]:
        """Take ZeRO-3's flat buffers out of `kept`, and cut them up."""
        masters = {name: each for name, each in kept.items() if each and ".fp32_flat_groups." in name}
        lengths = {name: -(-self._numel(name) // self.ranks) for name in self.stepped}
        if not masters or sum(each.numel for each in masters.values()) != sum(lengths.values()):
            return
        states: dict[int, list[str]] = defaultdict(list)
        for key in kept:
            if found := _STATE.fullmatch(key):
                states[int(found[1])].append(key)
        names = iter(lengths)
        for index, (key, master) in enumerate(masters.items()):
            buffers = {"": kept.pop(key)}
            for other in states[index]:
                if (each := kept[other]) and each.shape == master.shape:
                    buffers[f" ({other.rpartition('.')[2]})"] = kept.pop(other)
            start = 0
            while start < master.numel:
                name = next(names)
                parts = ((label, each.narrow(0, start, lengths[name])) for label, each in buffers.items() if each)
                yield from ((name + label, self._unpadded(name, part, rank)) for label, part in parts)
                start += lengths[name]

    def _numel(self, name: str) -> int:
        return math.prod(self.shapes[name])

    def _unpadded(self, name: str, part: StoredTensor, rank: int) -> StoredTensor:
        if len(part.shape) != 1:  # The parameter was added too late to be partitioned.
            return part
        return part.narrow(0, 0, max(0, min(part.numel, self._numel(name) - rank * part.numel)))
