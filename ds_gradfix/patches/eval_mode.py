"""ZeRO-3 gathers for modules in evaluation mode with a second coordinator, and refuses a backward through them.

Both hooks act only where stock is about to raise. From then on one coordinator serves all modules, as from 0.15.4.
"""

from ..compat import gathering
from ..compat.hooks import points, process
from ..compat.hooks.calls import FetchModule
from ..compat.optimizers.zero3 import Zero3Adapter
from ..run_info import Family, Harm
from ..utils.shadow import shadowed
from .patch import Affected, Patch


def allow_backward(gather_or_release: FetchModule, offload: object) -> object:
    """The module's own backward runs between these two calls, so it sees the flag as the script has set it."""
    if gather_or_release.module.training:
        return gather_or_release.proceed()
    gather_or_release.acted(gathering.join_coordinators(offload))
    with shadowed(gather_or_release.module, training=True):
        return gather_or_release.proceed()


def take_over_prefetch(fetch: FetchModule, adapter: Zero3Adapter) -> object:
    """A coordinator cannot wait for a weight that the other has prefetched, before the module changed its mode."""
    offload = adapter.parameter_offload
    if gathering.is_prefetched_for_other_mode(offload, fetch.module):
        fetch.acted(gathering.join_coordinators(offload))
    return fetch.proceed()


PATCH = Patch(
    name="eval-mode",
    summary='The backward raises "backward pass is invalid for module in evaluation mode".',
    affects=(
        Affected(
            (">=0.12.3,<=0.15.3",),
            "ZeRO-3",
            lambda run: run.family is Family.ZERO3,
            [points.FETCH_MODULE.on(take_over_prefetch)],
            exact=True,
        ),
    ),
    precondition="gradients pass through a module in evaluation mode, as after from_pretrained()",
    process_hooks=(process.BEFORE_MODULE_BACKWARD.on(allow_backward), process.AFTER_MODULE_BACKWARD.on(allow_backward)),
    harm=Harm.CRASH,
)
