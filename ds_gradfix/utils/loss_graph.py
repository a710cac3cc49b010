"""Reads the last few operations of a loss from its autograd graph. It draws no conclusion from them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Container, Iterator
from typing import Any, cast

from ..interrupts import reraise_if_from_script
from .graph import metadata_of
from .lazy import torch
from .types import Node, Tensor

# These operations copy, select or add up their operands, and do not scale them.
_UNSCALED = (
    *("ToCopy", "Clone", "View", "Alias", "Squeeze", "ReshapeAlias", "UnsafeView", "Stack", "Cat", "Sum"),
    *("Select", "Index", "Slice", "Gather", "MaskedSelect", "MaskedFill", "Where", "NanToNum"),
)
_MOST_NODES = 64
_HOOKS_ARE_OURS = "ds_gradfix_hooks"


def kind_of(node: Node) -> str:
    """Names the node's operation, such as "Div" or "NllLoss"."""
    return type(node).__name__.partition("Backward")[0]


def terms(top: Node | None, may_sync: bool = False, ends: Container[Node] = ()) -> Iterator[tuple[Node, float]]:
    """Yields each node on which `top` depends linearly, with its factor, nearest first and once for each path.

    A factor that lies on the device counts as NaN, unless `may_sync` allows waiting for it. Paths stop at `ends`.
    """
    waiting: deque[tuple[Node | None, float]] = deque([(top, 1.0)])
    for _ in range(_MOST_NODES):
        if not waiting:
            return
        node, factor = waiting.popleft()
        if node is not None:
            yield node, factor
            if node not in ends and (own := factor_of(node, may_sync)) is not None:
                waiting += [(following, factor * own) for following, _ in node.next_functions if following is not None]


def factor_of(node: Node, may_sync: bool = False) -> float | None:
    """Returns what the node multiplies its operands by, or None if it is not linear in them."""
    kind = kind_of(node)
    if kind in ("Div", "Mul"):
        constant = _constant_operand(node)
        if constant is not None and constant.numel() != 1:
            return 1.0 if kind == "Mul" else None  # This is a mask, or a weight for each label.
        if constant is not None and not (may_sync or constant.is_cpu):
            return math.nan
        # Under a dispatch mode, float() fails on a Python number that autograd has saved.
        if constant is None or not (value := float(constant) if constant.dim() else cast(float, constant.tolist())):
            return None
        return 1 / value if kind == "Div" else value
    if kind == "Add":
        return abs(float(getattr(node, "_saved_alpha", 1)))
    if kind == "Mean":
        count = getattr(node, "_saved_self_sym_numel", None)
        return 1 / count if count else None
    return 1.0 if kind in _UNSCALED or _is_zero3_wrapper(node) else None


def constant_of(node: Node) -> Tensor | None:
    """Returns the single number that a Div node divides by, or that a Mul node multiplies by."""
    operand = _constant_operand(node)
    return operand if operand is not None and operand.numel() == 1 else None


def _constant_operand(node: Node) -> Tensor | None:
    """Returns the operand that needs no gradient, if it can be read."""
    operands = [following for following, _ in node.next_functions]
    if len(operands) == 2 and None not in operands:
        return None
    side = "self" if operands[0] is None else "other"
    if (side == "self" and kind_of(node) == "Div") or not _can_be_read_twice(node, f"_raw_saved_{side}"):
        return None
    value = _saved(node, f"_saved_{side}")
    if isinstance(value, (int, float)):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return value if torch.is_tensor(value) else None


def saved_by_compiler(node: Node) -> tuple[Tensor, ...]:
    """Returns the tensors that a compiled function has saved for its backward, and none for any other node."""
    if kind_of(node) != "CompiledFunction":
        return ()
    # Only newer torch shows whether a saved tensor has hooks. Elsewhere we must assume that it has.
    is_plain = (getattr(each, "unpack_hook", True) is None for each in _saved(node, "_raw_saved_tensors") or ())
    return tuple(filter(torch.is_tensor, _saved(node, "saved_tensors") or ())) if all(is_plain) else ()


def _saved(node: Node, name: str) -> Any:
    try:
        return getattr(node, name, None)
    except RuntimeError as error:  # The graph has been freed, which the backward will say.
        reraise_if_from_script(error)
        return None


def _can_be_read_twice(node: Node, raw_name: str) -> bool:
    """Activation offloading sets hooks that hand a saved tensor back only once."""
    saved = _saved(node, raw_name)
    if saved is None or hasattr(saved, "unpack_hook"):
        return getattr(saved, "unpack_hook", None) is None
    # Older torch does not show the hooks, but refuses a second pair.
    try:
        saved.register_hooks(lambda tensor: (tensor, tensor._version), _unpack_checked)
        metadata_of(node)[_HOOKS_ARE_OURS] = True
    except RuntimeError as error:
        reraise_if_from_script(error)
    return _HOOKS_ARE_OURS in metadata_of(node)


def _unpack_checked(packed: tuple[Tensor, int]) -> Tensor:
    """Checks for an in-place change, which autograd does not do for a saved tensor that has hooks."""
    tensor, version = packed
    if tensor._version != version:
        raise RuntimeError("A factor of the loss was changed in place between the forward and the backward.")
    return tensor


def _is_zero3_wrapper(node: Node) -> bool:
    """ZeRO-3 puts a function of its own around each module's output."""
    return str(getattr(getattr(node, "_forward_cls", None), "__module__", "")).startswith("deepspeed.runtime.zero")
