"""TiledFusedLogitsLoss runs the head's backward inside its forward, before any factor on the loss is known.

We let the forward compute only the loss. The real backward runs DeepSpeed's tiles again, with the factor on each.
"""

from __future__ import annotations

import math
from typing import Any

from ..compat.engine import any_engine_trains
from ..compat.hooks import process
from ..compat.hooks.calls import OutputGradient
from ..compat.hooks.process_calls import TiledLoss
from ..errors import GradfixError
from ..utils import graph
from ..utils.forward_state import ForwardState
from ..utils.lazy import torch
from ..utils.types import Tensor
from .patch import Affected, Patch

_NOT_REPEATABLE = (
    "The function that TiledFusedLogitsLoss was given has returned another loss in the backward than in the forward. "
    "Make it depend only on its arguments and the weights. If nothing scales this loss, not even accumulation or "
    "fp16, you can set disable=tiled-loss instead."
)


def put_backward_off(forward: TiledLoss, context: Any) -> object:
    x, loss_of_tile = forward.x, forward.loss_of_tile
    if not (x.requires_grad and x.dim() > 1 and x.numel() and any_engine_trains()):
        return forward.proceed()
    # torch may cut fewer tiles than were asked for. DeepSpeed would then wait for the last, and miscount the mean.
    tokens = len(x) * x.shape[1]
    forward.tiles = math.ceil(tokens / math.ceil(tokens / forward.tiles))
    state = ForwardState(x.device.type)
    # Stock scales the input's gradient afterwards. That is enough for a frozen head, unless it underflows before.
    is_put_off = torch.float16 in (x.dtype, state.autocast_dtype) or any(each.requires_grad for each in forward.params)

    def first_pass(owner: object, tile: Tensor, *others: Tensor) -> Tensor:
        nonlocal is_put_off
        with torch.set_grad_enabled(not is_put_off), state.autocast():
            loss = loss_of_tile(owner, tile, *others)
        if loss.grad_fn is not None:  # The script's list may lack a weight, such as an adapter's.
            is_put_off = any(leaf is not tile for leaf in graph.functions_and_leaves(loss.grad_fn)[1])
        return loss.detach().requires_grad_() if is_put_off else loss

    forward.loss_of_tile = first_pass
    loss = forward.proceed()
    if is_put_off:
        context.second_pass = forward.repeater(), loss_of_tile, state
        context.save_for_backward(x, forward.y, forward.mask, loss.clone())
    return loss


def run_tiles_again(backward: OutputGradient, context: Any) -> object:
    if not hasattr(context, "second_pass"):
        return backward.proceed()
    repeat, loss_of_tile, state = context.second_pass
    *inputs, first = context.saved_tensors
    factor = backward.gradient

    def second_pass(*arguments: object) -> Tensor:
        loss = loss_of_tile(*arguments).clone()
        loss.register_hook(lambda gradient: gradient * factor)
        return loss

    with state.restored():
        second, gradients = repeat(second_pass, *inputs)
    # Stock's backward reads from the device once, too. The tolerance is for kernels that are not deterministic.
    is_same = torch.isclose(second, first, rtol=0.02, atol=0.01, equal_nan=True)
    is_same, is_scaled = torch.stack([is_same, factor != 1]).tolist()
    if not is_same:
        raise GradfixError(_NOT_REPEATABLE)
    backward.acted(is_scaled)
    return gradients


PATCH = Patch(
    name="tiled-loss",
    summary="TiledFusedLogitsLoss leaves every factor on the loss out of the head's gradient.",
    affects=(Affected((">=0.17.4",), "any config", lambda run: True),),
    precondition="the loss is a TiledFusedLogitsLoss, and the script, the accumulation or fp16 scales it",
    enlarges_gradients=True,
    process_hooks=(process.TILED_LOSS_FORWARD.on(put_backward_off), process.TILED_LOSS_BACKWARD.on(run_tiles_again)),
)
