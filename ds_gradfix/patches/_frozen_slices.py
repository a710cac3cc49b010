"""Preserves spans of a flat tensor of master weights, and their optimizer state, across the inner step."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..compat.optimizers.adapter import MasterSlice
from ..utils.elementwise import Span, is_per_element
from ..utils.introspection import algorithm_of, decouples_decay, learning_rate_of, stepping_class
from ..utils.lazy import torch
from ..utils.tensors import chunks
from ..utils.types import Optimizer, Tensor

# Kernels round the tail of a tensor differently. Cuts at multiples of this keep each element in its vector lane.
BLOCK = 256
_ADAM = re.compile(r"(paged)?adamw?(\d+bit|fp8)?")
_SLIGHT = 0.02  # An update that is off by less than this is not worth a copy.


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


def _bias_correction(count: int, betas: Sequence[float]) -> float:
    return math.sqrt(1 - float(betas[1]) ** count) / (1 - float(betas[0]) ** count)


@contextmanager
def with_own_counts(
    master: Tensor, by_lag: Mapping[int, Sequence[Span]], inner: Optimizer, group: Mapping[str, Any], on_host: bool
) -> Iterator[None]:
    """For an Adam that cannot step a part, rescales each span's update to the bias correction of its own count."""
    library = stepping_class(inner).partition(".")[0]
    is_adam = library in ("bitsandbytes", "torchao", "torch") and _ADAM.fullmatch(algorithm_of(inner))
    # A hook after the step may have edited the weights, and that is no part of the update.
    if not (by_lag and is_adam and master.grad is not None) or vars(inner).get("_optimizer_step_post_hooks"):
        yield
        return
    count, betas = int(inner.state.get(master, {}).get("step", 0)) + 1, group["betas"]
    factors = {lag: _bias_correction(max(count - lag, 1), betas) / _bias_correction(count, betas) for lag in by_lag}
    saved = [
        (view, view.to("cpu" if on_host else view.device, copy=True), factor)
        for lag, factor in factors.items()
        if abs(factor - 1) > _SLIGHT
        for view in _views(master, by_lag[lag])
    ]
    yield
    is_decoupled = library == "bitsandbytes" or decouples_decay(inner)
    decay = learning_rate_of(group) * group["weight_decay"] if is_decoupled else 0
    for view, earlier, factor in saved:
        for now, before in zip(chunks(view), earlier.split([len(each) for each in chunks(view)])):
            now.lerp_(before.to(now.device) * (1 - decay), 1 - factor)
