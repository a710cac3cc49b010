"""Decides which parameters have a gradient."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

Parameter = TypeVar("Parameter", bound="Tensor")

# PyTorch keeps a gradient in the first, Megatron and fairscale in the second, and ZeRO-1 in the third.
GRADIENT_ATTRIBUTES = ("grad", "main_grad", "grad_accum")


def params_with_grad(params: Iterable[Parameter]) -> list[Parameter]:
    """Return the trainable parameters that hold a gradient. A frozen one never counts, even with a leftover one."""
    return [
        param
        for param in params
        if getattr(param, "requires_grad", False)
        and any(getattr(param, name, None) is not None for name in GRADIENT_ATTRIBUTES)
    ]
