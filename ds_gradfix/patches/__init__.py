"""Every patch, in the order in which they wrap: on a shared seam, an earlier one stands outside a later one."""

from . import (
    fp16_early_return,
    fp16_loss_scale,
    frozen_params,
    init_step,
    nonfinite_skip,
    overlap_comm,
    post_clip_norm,
    zero3_streams,
)
from .patch import Patch

__all__ = ["PATCHES", "PATCH_NAMES", "Patch"]

PATCHES = (
    post_clip_norm.PATCH,
    # These settle which gradients a step has, before the norm is taken.
    frozen_params.PATCH,
    # The verdict on the step.
    nonfinite_skip.PATCH,
    fp16_early_return.PATCH,
    # Backward.
    fp16_loss_scale.PATCH,
    overlap_comm.PATCH,
    zero3_streams.PATCH,
    # Building and loading.
    init_step.PATCH,
)
PATCH_NAMES = tuple(patch.name for patch in PATCHES)
