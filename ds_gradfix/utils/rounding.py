"""Tells what rounding has done to a weight from what a script has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .lazy import torch

USUAL_WEIGHT = 0.01  # a nudge to a weight near 0 may be this large
_CHUNK = 2**20  # elements


def slack_of(weight: Any) -> float:
    """Relative. It is what adding something and taking it off again can leave, as in SAM."""
    return float(2 * torch.finfo(weight.dtype).eps)


def is_close(weight: Any, other: Any, slack: float) -> Any:
    return torch.isclose(weight, other.to(weight.dtype), slack, slack * USUAL_WEIGHT, equal_nan=True)


def side_by_side(master: Any, *weights: Any) -> Iterator[tuple[Any, ...]]:
    """Views that cover the master, each with the same elements of the weights, on its device."""
    tensors = (master, *(each.detach() for each in weights))
    if not all(each.is_contiguous() for each in tensors):
        return iter([(master, *(each.reshape(master.shape).to(master.device) for each in tensors[1:]))])
    chunks = zip(*(each.view(-1).split(_CHUNK) for each in tensors))
    return ((ours, *(each.to(ours.device) for each in theirs)) for ours, *theirs in chunks)


def unrounded(weight: Any, source: Any, dtype: Any) -> Any:
    """`weight`, with the elements of `source` wherever it holds no more than their rounding to `dtype`."""
    if dtype == weight.dtype:
        return weight
    exact = source.to(weight.dtype)
    return exact.where(is_close(weight, exact.to(dtype), slack_of(weight)), weight)


def is_only_rounded(weight: Any, master: Any, dtype: Any) -> bool:
    """Whether a gather in another dtype explains all of the difference."""
    if dtype == weight.dtype:
        return False
    slack = slack_of(weight)
    return all(is_close(unrounded(it, ours, dtype), ours, slack).all() for ours, it in side_by_side(master, weight))
