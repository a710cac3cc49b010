"""Tells what rounding has done to a weight from what a script has."""

from __future__ import annotations

from typing import Any

from .lazy import torch

USUAL_WEIGHT = 0.01  # a nudge to a weight near 0 may be this large
_CHUNK = 2**20  # elements


def slack_of(weight: Any) -> float:
    """Relative. It is what adding something and taking it off again can leave, as in SAM."""
    return float(2 * torch.finfo(weight.dtype).eps)


def unrounded(weight: Any, source: Any, dtype: Any) -> Any:
    """`weight`, with the elements of `source` wherever it holds no more than their rounding to `dtype`."""
    if dtype == weight.dtype:
        return weight
    result, slack = weight.detach().flatten().clone(), slack_of(weight)
    for ours, theirs in zip(result.split(_CHUNK), source.detach().flatten().split(_CHUNK)):
        exact = theirs.to(ours)
        ours.copy_(exact.where(torch.isclose(ours, exact.to(dtype).to(ours), slack, slack * USUAL_WEIGHT), ours))
    return result.view(weight.shape)
