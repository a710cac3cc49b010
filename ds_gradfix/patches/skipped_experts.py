"""Many of transformers' MoE blocks skip an expert without tokens, so ZeRO-3's ranks gather different weights.

Leaf modules would mend that too, but they crash in some runs that work without them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..compat import gathering
from ..compat.hooks import process
from ..compat.hooks.calls import OfModel
from ..compat.optimizers.usage import HAD_INPUT
from ..run_info import Family, Harm
from ..utils.lazy import dist, torch
from ..utils.shadow import shadowed
from ..utils.types import Module, Tensor
from .patch import EVERY_RELEASE, Affected, Patch


class EveryExpert:
    """Runs each expert that a block skips in its turn, on no tokens. Autograd then keeps one order on all ranks too."""

    def __init__(self, block: Module, experts: Sequence[Module], acted: Callable[[], None]) -> None:
        self._experts, self._acted, self._next = experts, acted, 0
        self._hidden: Tensor | None = None  # This is the block's input, while the block runs.
        self._zeros: list[Tensor] = []
        block.register_forward_pre_hook(self._begin, with_kwargs=True)
        for index, expert in enumerate(experts):
            vars(expert)[HAD_INPUT] = False
            expert.register_forward_pre_hook(functools.partial(self._before_expert, index))
        for other in (child for child in block.children() if child not in experts):
            other.register_forward_pre_hook(self._before_other)
        block.register_forward_hook(self._end, always_call=True)

    def _begin(self, block: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._hidden, self._next, self._zeros = args[0] if args else kwargs.get("hidden_states"), 0, []

    def _before_expert(self, index: int, *_: object) -> None:
        self._run_up_to(index)
        self._next = index + 1
        vars(self._experts[index])[HAD_INPUT] |= torch.is_grad_enabled()

    def _before_other(self, *_: object) -> None:
        if self._next:  # A shared expert follows the routed ones.
            self._run_up_to(len(self._experts))

    def _run_up_to(self, stop: int) -> None:
        if self._hidden is None:  # The script calls an expert by itself.
            return
        for expert in self._experts[self._next : stop]:
            # A checkpoint's recomputation ends at the last tensor that is saved. square() puts that past the expert.
            with shadowed(expert, **{HAD_INPUT: False}):  # This run does not count as a use.
                self._zeros.append(expert(self._hidden.flatten(0, -2)[:0]).square().sum())

    def _end(self, block: Module, args: object, output: Any) -> Any:
        if output is not None:  # Otherwise the block has raised, as it does at the end of a recomputation.
            self._run_up_to(len(self._experts))
        zeros, self._zeros, self._hidden = self._zeros, [], None
        if output is None or not zeros:
            return None
        self._acted()
        # The backward must reach those experts too.
        return (sum(zeros, output[0]), *output[1:]) if isinstance(output, tuple) else sum(zeros, output)


def _is_from_transformers(module: Module) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def moe_blocks(module: Module) -> Iterator[tuple[Module, list[Module]]]:
    """Experts that share one tensor or one leaf module are gathered together anyway, and do not count."""
    if gathering.is_leaf(module):
        return
    experts = dict(module.named_children()).get("experts")
    if isinstance(experts, (torch.nn.ModuleList, torch.nn.ModuleDict)) and _is_from_transformers(module):
        if not gathering.is_leaf(experts):  # From version 5, the list has a forward of its own.
            yield experts if _is_from_transformers(experts) else module, list(experts.children())
        return
    for child in module.children():
        yield from moe_blocks(child)


def run_every_expert(hook_modules: OfModel, offload: object) -> object:
    """These hooks must be registered before ZeRO's, which gather."""
    acted = hook_modules.counter()
    for block, experts in moe_blocks(hook_modules.model) if dist.get_world_size() > 1 else ():
        EveryExpert(block, experts, acted)
    return hook_modules.proceed()


PATCH = Patch(
    name="skipped-experts",
    summary="The job hangs or mixes up the experts' weights, once the ranks use different experts.",
    affects=(Affected(EVERY_RELEASE, "ZeRO-3", lambda run: run.family is Family.ZERO3, libraries=("transformers",)),),
    precondition="the model has one of transformers' MoE blocks that skip experts",
    process_hooks=(process.HOOK_MODULES.on(run_every_expert),),
    harm=Harm.CRASH,
)
