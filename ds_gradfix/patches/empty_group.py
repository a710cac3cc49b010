"""The engine drops empty parameter groups, but a scheduler that was built earlier still counts them by position."""

from __future__ import annotations

import copy
import operator
from typing import Any

import wrapt

from ..compat import schedules
from ..compat.hooks import process
from ..compat.hooks.calls import TakeOptimizer
from ..run_info import Harm
from ..utils.types import Optimizer
from .patch import EVERY_RELEASE, Affected, Patch


class WithDroppedGroups(wrapt.ObjectProxy):
    """A view of an optimizer with its empty groups still in place. A copy or a pickle of it is the bare optimizer."""

    def __init__(self, optimizer: Optimizer, dropped: dict[int, dict[str, Any]]) -> None:
        super().__init__(optimizer)
        self._self_dropped = dropped

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups = list(self.__wrapped__.param_groups)  # A load replaces these.
        for index, group in self._self_dropped.items():
            groups.insert(index, group)
        return groups

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


def keep_places(take: TakeOptimizer, engine: Any) -> object:
    optimizer, before = take.optimizer, list(getattr(take.optimizer, "param_groups", ()))
    empty = {index: group for index, group in enumerate(before) if len(group["params"]) == 0}
    result = take.proceed()
    dropped = {index: group for index, group in empty.items() if all(group is not it for it in optimizer.param_groups)}
    if dropped:
        # An optimizer does not know its schedulers, and accelerate does not show them to the engine.
        for scheduler in (schedules.given_to(engine), *schedules.all_schedulers()):
            if getattr(scheduler, "__dict__", {}).get("optimizer") is optimizer:
                scheduler.optimizer = WithDroppedGroups(optimizer, dropped)
                take.acted()
    return result


PATCH = Patch(
    name="empty-group",
    summary="The scheduler raises an error, or before torch 2.10 gives groups the learning rates of others.",
    affects=(Affected(EVERY_RELEASE, "any config", lambda run: True),),
    precondition="a parameter group is empty and the scheduler is built first, as with LoRA under Trainer to 5.0",
    process_hooks=(process.TAKE_OPTIMIZER.on(keep_places),),
    harm=Harm.CRASH,
)
