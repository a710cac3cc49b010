"""Several patches share this repair for runs without ZeRO. It clips by a norm that is taken over the whole model."""

from ..compat.hooks import Hooks, points
from ..compat.hooks.calls import Clip, CombineNorms
from ..compat.optimizers.half import HalfAdapter
from ..compat.optimizers.plain import PlainAdapter
from ..utils.lazy import accelerator, torch

# In fp32, 0.13.2 cannot clip at all, so all of its runs get this repair anyway.
RELEASES_THAT_CLIP = (">=0.12.3,!=0.13.2",)


def clip_by_whole_norm(clip: Clip, adapter: PlainAdapter) -> object:
    if adapter.has_own_clipping:
        return clip.proceed()
    norm = adapter.clip_by_whole_norm()
    clip.changes_update(adapter.step.clip_factor(norm) < 1)
    return torch.full((), norm, device=accelerator().current_device_name())  # Newer releases report this tensor.


def supply_whole_norm(combine: CombineNorms, adapter: HalfAdapter) -> object:
    combine.norms = [norm := adapter.whole_norm()]
    combine.changes_update(adapter.step.clip_factor(abs(norm) / adapter.step.loss_scale) < 1)
    return combine.proceed()


HOOKS: Hooks = [points.PLAIN_CLIP.on(clip_by_whole_norm), points.HALF_NORM.on(supply_whole_norm)]
