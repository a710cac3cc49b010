"""The one rule for which parameters have a gradient."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

Parameter = TypeVar("Parameter")

# PyTorch's own, Megatron's and fairscale's, and ZeRO-1's.
GRADIENT_ATTRIBUTES = ("grad", "main_grad", "grad_accum")


def params_with_grad(params: Iterable[Parameter]) -> list[Parameter]:
    """The trainable parameters that hold a gradient. A frozen one never counts, even with a leftover gradient."""
    return [
        param
        for param in params
        if getattr(param, "requires_grad", False)
        and any(getattr(param, name, None) is not None for name in GRADIENT_ATTRIBUTES)
    ]
