"""SequenceTiledCompute returns the mean of its tiles, and its backward is that of their sum."""

from typing import Any

from ..compat.hooks import process
from ..compat.hooks.calls import OutputGradient
from ..compat.hooks.process_calls import TiledCompute
from .patch import Affected, Patch


def note_reduction(forward: TiledCompute, context: Any) -> object:
    context.is_mean_of_tiles = forward.reduction == "mean"
    return forward.proceed()


def divide_by_tiles(backward: OutputGradient, context: Any) -> object:
    if getattr(context, "is_mean_of_tiles", False):
        backward.gradient = backward.gradient / context.shards
        backward.acted(context.shards > 1)
    return backward.proceed()


PATCH = Patch(
    name="tiled-mean",
    summary="The gradient of a mean over tiles is too large by the number of tiles.",
    affects=(Affected((">=0.17.0,<=0.17.3",), "any config", lambda run: True, exact=True),),
    precondition="SequenceTiledCompute takes the mean of its tiles",
    process_hooks=(
        process.TILED_COMPUTE_FORWARD.on(note_reduction),
        process.TILED_COMPUTE_BACKWARD.on(divide_by_tiles),
    ),
)
