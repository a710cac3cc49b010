"""The repair that several patches share: without ZeRO, clip by a norm that is taken over the whole model."""

from __future__ import annotations

from ..compat.call import Call, Hooks
from ..compat.half import HalfAdapter
from ..compat.plain import PlainAdapter
from ..compat.seams import Seam


def clip_by_whole_norm(clip: Call, optimizer: PlainAdapter) -> object:
    clip.acted()
    return optimizer.clip_by_whole_norm()


def supply_whole_norm(combine: Call, optimizer: HalfAdapter) -> object:
    combine.first = [optimizer.whole_norm()]
    combine.acted()
    return combine.proceed()


HOOKS: Hooks = {Seam.PLAIN_CLIP: clip_by_whole_norm, Seam.HALF_NORM: supply_whole_norm}
