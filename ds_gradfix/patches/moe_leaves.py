"""Many of transformers' MoE blocks skip an expert without tokens, so ZeRO-3's ranks gather different weights."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator

from ..compat import gathering
from ..compat.hooks import process
from ..compat.hooks.calls import OfModel
from ..run_info import Family, Harm
from ..utils.lazy import torch
from ..utils.types import Module
from .patch import Affected, Patch

# One class skips in some versions and not in others, so its source decides. These are transformers' ways to skip.
_SKIPPING = re.compile(r"for \w+ in (expert_hit|idx_mask)|== 0:\s+continue|if token_indices\.numel\(\) > 0:")


@functools.cache
def _skips(kind: type) -> bool:
    has_source = kind.__module__.startswith("transformers.models.") and inspect.getsourcefile(kind) is not None
    return has_source and _SKIPPING.search(inspect.getsource(kind)) is not None


def skipping_blocks(module: Module) -> Iterator[Module]:
    """Experts that share one tensor are gathered together anyway, so only those that are modules count."""
    choice, children = gathering.leaf_choice(module), dict(module.named_children())
    has_experts = isinstance(children.get("experts", module), (torch.nn.ModuleList, torch.nn.ModuleDict))
    kind: type = type(module)
    if choice is None and has_experts and _skips(kind):
        yield module
    elif not choice:
        yield from (block for child in children.values() for block in skipping_blocks(child))


def mark_leaves(hook_modules: OfModel, offload: object) -> object:
    for block in skipping_blocks(hook_modules.model):
        gathering.make_leaf(block)
        hook_modules.acted()
    return hook_modules.proceed()


PATCH = Patch(
    name="moe-leaves",
    summary="The job hangs or mixes up the experts' weights, once the ranks use different experts.",
    affects=(
        Affected(
            (">=0.13.2",), "ZeRO-3", lambda run: run.family is Family.ZERO3, exact=True, libraries=("transformers",)
        ),
    ),
    precondition="the model has one of transformers' MoE blocks that skip experts",
    process_hooks=(process.HOOK_MODULES.on(mark_leaves),),
    harm=Harm.CRASH,
)
