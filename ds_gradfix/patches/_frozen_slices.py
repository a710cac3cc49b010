"""Keeps spans of a master, and of the optimizer's state for it, as they are across the inner step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..compat.optimizers.adapter import MasterSlice
from ..utils.elementwise import Span, is_per_element
from ..utils.lazy import torch

# Kernels round the tail of a tensor differently. Cut at multiples of this, every element keeps its place in a vector.
BLOCK = 256


def spans_of(pieces: Iterable[MasterSlice]) -> list[Span]:
    """In order, with neighbours joined."""
    spans: list[Span] = []
    for start, end in sorted((piece.start, piece.start + piece.length) for piece in pieces):
        spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
    return spans


def around(frozen: Sequence[Span], size: int) -> tuple[list[Span], list[Span]]:
    """The spans to step, which leave out the whole blocks that are frozen; and the frozen edges inside them.

    The first block is always stepped, so that every rank counts the step.
    """
    stepped, edges, position = [], [], 0
    for start, end in frozen:
        first, last = max(-(-start // BLOCK), 1) * BLOCK, end // BLOCK * BLOCK
        if first < last:
            stepped.append((position, first))
            position = last
        edges += [(start, first), (last, end)] if first < last else [(start, end)]
    stepped.append((position, size))
    return [each for each in stepped if each[0] < each[1]], [each for each in edges if each[0] < each[1]]


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.is_floating_point() and value.element_size() > 1


def _views(tensor: Any, spans: Sequence[Span]) -> list[Any]:
    if list(spans) == [(0, tensor.numel())]:
        return [tensor.detach()]  # it need not be flat
    return [tensor.detach().view(-1)[start:end] for start, end in spans]


@contextmanager
def put_back_afterwards(master: Any, spans: Sequence[Span], inner: Any, on_host: bool = False) -> Iterator[None]:
    """State that the step creates keeps the optimizer's own first value.

    Quantised state shares its scales between elements, so a part of it cannot be put back. It is left to the optimizer.
    """

    def tensors() -> dict[object, Any]:
        state = {key: value for key, value in inner.state.get(master, {}).items() if is_per_element(value, master)}
        return {None: master, **(state if all(map(_is_plain, state.values())) else {})}

    for gradient in () if master.grad is None else _views(master.grad, spans):
        gradient.zero_()
    saved = {
        key: [view.to("cpu" if on_host else view.device, copy=True) for view in _views(tensor, spans)]
        for key, tensor in tensors().items()
    }
    yield
    for key, tensor in tensors().items():
        for view, earlier in zip(_views(tensor, spans), saved.get(key, ())):
            view.copy_(earlier)
