"""A tiled layer's backward takes each tile to be one stretch of memory, which holds only for a single sample.

We hand it the incoming gradient in that layout, and take the outgoing one out of it.
"""

from typing import Any

from ..compat.hooks import process
from ..compat.hooks.calls import OutputGradient
from ..utils.lazy import torch
from ..utils.types import Tensor
from .patch import Affected, Patch


def _to_stretches(gradient: Tensor, count: int) -> Tensor:
    return torch.cat([tile.flatten() for tile in gradient.chunk(count, 1)]).view(gradient.shape)


def _from_stretches(gradient: Tensor, count: int) -> Tensor:
    tiles = gradient.chunk(count, 1)
    stretches = gradient.view(-1).split([tile.numel() for tile in tiles])
    return torch.cat([stretch.view(tile.shape) for stretch, tile in zip(stretches, tiles)], 1)


def follow_layout(backward: OutputGradient, context: Any) -> object:
    if backward.gradient.dim() > 1 and len(backward.gradient) > 1:  # That of a loss is not tiled.
        backward.gradient = _to_stretches(backward.gradient, context.shards)
    results = backward.proceed()
    is_batch = [each is not None and len(each) > 1 for each in results]
    backward.acted(any(is_batch) and context.shards > 1)
    return tuple(_from_stretches(each, context.shards) if mixed else each for each, mixed in zip(results, is_batch))


PATCH = Patch(
    name="tiled-batch",
    summary="The gradients of a tiled layer land on the wrong tokens.",
    affects=(Affected((">=0.17.0,<=0.17.2",), "any config", lambda run: True, exact=True),),
    precondition="TiledMLP or SequenceTiledCompute gets several samples",
    process_hooks=(process.TILED_MLP_BACKWARD.on(follow_layout), process.TILED_COMPUTE_BACKWARD.on(follow_layout)),
)
