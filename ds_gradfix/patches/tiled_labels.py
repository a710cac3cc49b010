"""TiledLoss weights each tile by its labels in the forward, and all tiles alike in the backward."""

from typing import Any

from ..compat.hooks import process
from ..compat.hooks.process_calls import TiledLogits
from ..utils.types import Tensor
from .patch import Affected, Patch

_IGNORED = -100


def weight_by_labels(forward: TiledLogits, context: Any) -> object:
    loss = forward.proceed()
    loss_of_tile, tiles, acted = context.loss_fn, context.shards, forward.counter()
    total = int((forward.labels != _IGNORED).sum())  # Stock reads the labels from the device too.

    def weighted(*, shift_labels: Tensor, **others: object) -> Tensor:
        weight = int((shift_labels != _IGNORED).sum()) * tiles / total  # The backward then divides by the tiles.
        if weight != 1:
            acted()
        return loss_of_tile(shift_labels=shift_labels, **others) * weight

    context.loss_fn = weighted  # Only the backward calls this one.
    return loss


PATCH = Patch(
    name="tiled-labels",
    summary="The gradient of TiledLoss gives too much weight to the tiles that have few labels.",
    affects=(Affected((">=0.17.0,<=0.19.7",), "any config", lambda run: True, exact=True),),
    precondition="the loss is a TiledLoss, and its tiles have different numbers of labels",
    process_hooks=(process.TILED_LOGITS_FORWARD.on(weight_by_labels),),
)
