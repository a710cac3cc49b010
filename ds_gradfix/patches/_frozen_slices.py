"""Preserves spans of a flat tensor of master weights, and their optimizer state, across the inner step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from ..compat.optimizers.adapter import MasterSlice
from ..utils.elementwise import Span, is_per_element
from ..utils.lazy import torch
from ..utils.types import Optimizer, Tensor

# Kernels round the tail of a tensor differently. Cuts at multiples of this keep each element in its vector lane.
BLOCK = 256


def spans_of(pieces: Iterable[MasterSlice]) -> list[Span]:
    """Returns them in order, with neighbours joined."""
    spans: list[Span] = []
    for start, end in sorted((piece.start, piece.start + piece.length) for piece in pieces):
        spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
    return spans


def split_around(frozen: Sequence[Span], size: int) -> tuple[list[Span], list[Span]]:
    """Returns the spans to step, which leave out every wholly frozen block, and the frozen edges inside those.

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


def with_lags(stepped: Sequence[Span], lagging: Mapping[Span, int]) -> dict[Span, int]:
    """Cuts the lagging spans out of the stepped ones that they lie in. What is left has a lag of 0."""
    cuts = sorted(edge for span in (*stepped, *lagging) for edge in span)
    return {**{(start, end): 0 for start, end in zip(cuts[::2], cuts[1::2]) if start < end}, **lagging}


def _is_unquantized(value: Tensor) -> bool:
    return type(value) is torch.Tensor and value.is_floating_point() and value.element_size() > 1


def _views(tensor: Tensor, spans: Sequence[Span]) -> list[Tensor]:
    if list(spans) == [(0, tensor.numel())]:
        return [tensor.detach()]  # A whole tensor need not be flat.
    return [tensor.detach().view(-1)[start:end] for start, end in spans]


@contextmanager
def preserved(master: Tensor, spans: Sequence[Span], inner: Optimizer, on_host: bool = False) -> Iterator[None]:
    """Copies the spans, and puts them back afterwards. State that the step creates keeps its first value.

    Quantized state shares its scales between elements, so a part of it cannot be put back. It is left to the optimizer.
    """

    def tensors() -> dict[str | None, Tensor]:
        state = {key: value for key, value in inner.state.get(master, {}).items() if is_per_element(value, master)}
        return {None: master, **(state if all(map(_is_unquantized, state.values())) else {})}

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
