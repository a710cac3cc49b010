"""This release takes the larger of 1 and the clip factor, where it should take the smaller."""

from __future__ import annotations

from ..facts import Family
from . import whole_norm
from .patch import Patch

PATCH = Patch(
    name="fp32-clip",
    summary="Clipping is inverted: large gradients pass, and small ones are blown up.",
    releases=("==0.13.2",),
    trigger="fp32 without ZeRO, with clipping",
    needed=lambda run: run.family is Family.PLAIN and run.clipping,
    hooks=whole_norm.HOOKS,
)
