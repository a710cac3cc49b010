"""Streams stored tensors, and judges their values. It maps no file, and holds one small block at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from io import BufferedReader

from ..fingerprint.sketch import WIDTH, fingerprint
from ..utils.lazy import torch
from ..utils.stored_tensors import StoredTensor, reading
from ..utils.types import Tensor
from .evidence import Evidence

_BLOCK = 2**21
_SMALL_READ = 2**14  # Reading this many elements costs little more than reading one.
_STARTS_AT_ZERO = re.compile(r"(^|\.)(lora_B|lora_embedding_A)(\.[^ ]*)?$")

Progress = Callable[[int], object]  # It is told each number of bytes that has been read.


@dataclass
class Values:
    """What has been read of a tensor. Parts that follow one another can be read into the same object."""

    fingerprint: list[float] | None = None  # It is taken only if it starts as a list.
    numel: int = 0
    has_nan: bool = False
    has_inf: bool = False
    has_number: bool = False  # Some element is finite, and not 0.
    dtype: str = ""

    @classmethod
    def with_fingerprint(cls) -> Values:
        return cls([0.0] * (WIDTH + 1))

    @property
    def is_mask(self) -> bool:
        return self.has_inf and not (self.has_nan or self.has_number)

    @property
    def is_ruined(self) -> bool:
        return self.has_nan or (self.has_inf and self.has_number)

    def read(self, tensor: StoredTensor, progress: Progress) -> None:
        self.dtype = tensor.dtype
        for block in _blocks(tensor):
            with reading(tensor.path, "tensors"), tensor.path.open("rb") as file:
                values = _load(file, block)
            self._add(values)
            progress(block.numel * block.element_size)

    def _add(self, values: Tensor) -> None:
        if self.fingerprint is not None:
            self.fingerprint = [a + b for a, b in zip(self.fingerprint, fingerprint(values, self.numel).tolist())]
        self.numel += values.numel()
        ends = list(map(float, values.aminmax()))
        if not all(map(math.isfinite, ends)):
            self.has_nan |= any(map(math.isnan, ends))
            self.has_inf |= any(map(math.isinf, ends))
            ends = list(map(float, values.nan_to_num(0, 0, 0).aminmax()))
        self.has_number |= any(ends)


def _halves(tensor: StoredTensor, axis: int) -> tuple[StoredTensor, StoredTensor]:
    half = tensor.shape[axis] // 2
    return tensor.narrow(axis, 0, half), tensor.narrow(axis, half, tensor.shape[axis] - half)


def _blocks(tensor: StoredTensor) -> Iterator[StoredTensor]:
    """Cut the tensor up in the order of its flattened elements."""
    if tensor.numel > _BLOCK:
        for half in _halves(tensor, next(axis for axis, size in enumerate(tensor.shape) if size > 1)):
            yield from _blocks(half)
    elif tensor.numel:
        yield tensor


def _load(file: BufferedReader, block: StoredTensor) -> Tensor:
    if block.span > max(2 * block.numel, _SMALL_READ):  # It lies scattered, as a part of a transposed tensor does.
        _, axis = max((stride, axis) for axis, stride in enumerate(block.strides) if block.shape[axis] > 1)
        return torch.cat([_load(file, half) for half in _halves(block, axis)], axis)
    file.seek(block.offset)
    if file.readinto(data := bytearray(block.span * block.element_size)) != len(data):
        raise EOFError("it ends within a tensor")
    return torch.frombuffer(data, dtype=getattr(torch, block.dtype)).as_strided(block.shape, block.strides)


def judge_values(tensors: Mapping[str, Values], where: str, evidence: Evidence, has_trained: bool = True) -> None:
    """`where` is "the checkpoint" or "the export"."""
    ruined = [name for name, each in tensors.items() if each.is_ruined]
    evidence.find("non-finite", f"In {where}, these hold NaN or inf", ruined)
    masks = [name for name, each in tensors.items() if each.is_mask]
    evidence.leave_out("mask", f"In {where}, these hold only inf and 0, as a mask may", masks)
    filled = {name: each for name, each in tensors.items() if each.numel}
    adapter = {name: each for name, each in filled.items() if has_trained and _STARTS_AT_ZERO.search(name)}
    unmoved = [name for name, each in adapter.items() if not (each.has_number or each.has_nan or each.has_inf)]
    if len(unmoved) == len(adapter):
        evidence.find("unmoved", f"The adapter in {where} never moved, and changes nothing. These are all 0", unmoved)
    else:
        evidence.leave_out("unmoved", f"In {where}, these are still 0, as in a layer that no batch uses", unmoved)
    if filled and not ruined:
        moved = ", and the adapter has moved" if len(unmoved) < len(adapter) else ""
        count, numel = len(filled) - len(masks), sum(each.numel for each in filled.values() if not each.is_mask)
        evidence.checked.append(f"In {where}, {count:,} tensors with {numel:,} values are finite{moved}.")
