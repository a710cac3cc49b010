"""Finds the files of an exported model, and lists its tensors."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..utils.stored_tensors import (
    StoredTensor,
    Tensors,
    UnreadableFile,
    read_pickle,
    read_safetensors,
    read_small_json,
    tensors_in,
)
from .evidence import Evidence

_INDEX = ".index.json"
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", _INDEX)
# Of several, the first is the one that from_pretrained would load.
_NAMES = (
    *("adapter_model.safetensors", "adapter_model.bin"),
    *(name + index for name in ("*model.safetensors", "*model.bin") for index in ("", _INDEX)),
)
_SHARD = "*model-*-of-*"
_MOST_TENSORS = 200_000
_EXPERT = re.compile(r"(.*\bexperts)\.(\d{1,9})\.(\w+)\.weight")
# transformers 5 trains a layer's experts as two tensors, and saves each expert's part under its former name.
_FUSED = {"gate_up_proj": ("w1", "w3", "gate_proj", "up_proj"), "down_proj": ("w2", "down_proj")}


class Export(NamedTuple):
    path: Path  # This is its only file, or its index.
    files: list[Path]
    tensors: Tensors

    @property
    def is_adapter(self) -> bool:
        return self.path.name.startswith("adapter_model.")


def find_export(place: Path, evidence: Evidence) -> Export | None:
    """`place` is a file of tensors, an index of shards, or the folder of either."""
    found = list({path: None for name in _NAMES for path in sorted(place.glob(name)) if not path.is_dir()})
    if place.is_dir() and not found:
        if shard := min(place.glob(_SHARD), default=None):
            raise UnreadableFile(f"{place} has shards, such as {shard.name}, but no *{_INDEX}. Did the save finish?")
        return None
    path = found[0] if found else place
    if others := [each.name for each in found[1:]]:
        evidence.leave_out("unread", f"{path.name} was read, and not {', '.join(others)}.")
    export = _read_shards(path, evidence) if path.name.endswith(_INDEX) else Export(path, [path], _read_file(path))
    if len(export.tensors) > _MOST_TENSORS:
        raise UnreadableFile(f"{path} has more tensors than the limit of {_MOST_TENSORS:,}.")
    return export


def _read_file(path: Path) -> Tensors:
    return read_safetensors(path) if path.suffix == ".safetensors" else tensors_in(read_pickle(path))


def _read_shards(index: Path, evidence: Evidence) -> Export:
    names_in: dict[str, list[str]] = defaultdict(list)
    for name, shard in read_small_json(index, "weight_map", dict).items():
        names_in[str(shard)].append(name)
    present = {path.name: path for path in index.parent.iterdir() if path.name in names_in and path.exists()}
    tensors = Tensors()
    for shard, names in names_in.items():
        held = _read_file(present[shard]) if shard in present else {}
        tensors.update(held)
        lack = "lacks them" if shard in present else "is not in the folder"
        absent = (name for name in names if name not in held)
        evidence.find("missing", f"{index.name} has these in {shard[:200]}, which {lack}", absent)
    return Export(index, list(present.values()), tensors)


def as_trained(tensors: Tensors, trained_names: Collection[str]) -> dict[str, list[StoredTensor]]:
    """Return each readable tensor as its parts, in order. Experts are joined if the checkpoint has them so."""
    fused = [kind for kind in _FUSED if any(name.endswith(f"experts.{kind}") for name in trained_names)]
    places = {part: (kind, place) for kind in fused for place, part in enumerate(_FUSED[kind])}
    parts: dict[str, dict[tuple[int, int], StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        expert = _EXPERT.fullmatch(name)
        if tensor and expert and expert[3] in places and name not in trained_names:
            kind, place = places[expert[3]]
            parts[f"{expert[1]}.{kind}"][int(expert[2]), place] = tensor
        elif tensor:
            parts[name][0, 0] = tensor
    return {name: [own[place] for place in sorted(own)] for name, own in parts.items()}
