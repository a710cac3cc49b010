"""A checksum of many tensors that is cheap enough for every step: it takes few kernels, and allocates nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from .lazy import accelerator, torch
from .types import Tensor

_LARGE = 2**17  # A tensor with so many elements is worth a kernel of its own.
_BATCH = 2**21
_WORD = 4  # So many elements of two bytes or more fill whole words of 64 bits.


class WordSums:
    """Adds up the tensors' bits as integers. One changed bit shows, but elements that only swap places may not."""

    def __init__(self) -> None:
        self._buffers: dict[object, Tensor] = {}

    def __call__(self, tensors: Iterable[Tensor]) -> Tensor:
        """Returns a vector on the accelerator."""
        device = accelerator().current_device_name()
        with torch.no_grad():
            sums = [each.view(torch.int64).sum().to(device) for each in self._in_words(tensors)]
            return torch.stack(sums) if sums else torch.zeros(0, device=device)

    def _in_words(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        small: dict[object, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            flat = tensor if tensor.ndim == 1 else tensor.reshape(-1)
            if flat.numel() >= _LARGE:
                flat = flat.contiguous()
                start = -flat.storage_offset() % _WORD
                head, body, tail = flat.tensor_split([start, start + (flat.numel() - start) // _WORD * _WORD])
                yield body
                small[flat.dtype, flat.device] += (head, tail)
            else:
                small[flat.dtype, flat.device].append(flat)
        for kind, parts in small.items():
            first = size = 0
            for index, part in enumerate(parts, 1):
                size += part.numel()
                if size >= _BATCH or (size and index == len(parts)):
                    yield self._joined(kind, parts[first:index], size)
                    first, size = index, 0

    def _joined(self, kind: object, parts: list[Tensor], size: int) -> Tensor:
        padded = size + -size % _WORD
        if kind not in self._buffers or self._buffers[kind].numel() < padded:
            self._buffers[kind] = parts[0].new_empty(padded)
        buffer = self._buffers[kind][:padded]
        torch.cat(parts, out=buffer[:size])
        buffer[size:].zero_()
        return buffer
