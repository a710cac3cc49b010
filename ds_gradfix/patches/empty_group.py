"""The engine drops empty parameter groups, but a scheduler that was built earlier still counts them by position."""

import copy
import operator
from typing import Any

import wrapt

from ..compat import schedules
from ..compat.hooks import process
from ..compat.hooks.process_calls import TakeOptimizer
from ..run_info import Harm
from .patch import EVERY_RELEASE, Affected, Patch


class WithDroppedGroups(wrapt.ObjectProxy):
    """A view of an optimizer with its empty groups still in place. A copy or a pickle of it is the bare optimizer."""

    def __init__(self, optimizer: object, dropped: dict[int, dict[str, Any]], scheduler: object) -> None:
        super().__init__(optimizer)
        self._self_dropped, self._self_scheduler = dropped, scheduler

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups = list(self.__wrapped__.param_groups)  # A load replaces these.
        if len(getattr(self._self_scheduler, "base_lrs", ())) == len(groups):
            return groups  # The script has cut the scheduler's lists down by itself, or has loaded such lists.
        for index, group in self._self_dropped.items():
            groups.insert(index, group)
        return groups

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


def keep_places(take: TakeOptimizer, engine: Any) -> object:
    optimizer = take.optimizer
    groups = getattr(optimizer, "param_groups", ())
    empty = {index: group for index, group in enumerate(groups) if len(group["params"]) == 0}
    result = take.proceed()
    dropped = {index: group for index, group in empty.items() if all(group is not it for it in optimizer.param_groups)}
    if dropped:
        # An optimizer does not know its schedulers, and accelerate does not show them to the engine.
        for scheduler in (schedules.given_to(engine), *schedules.all_schedulers()):
            if getattr(scheduler, "__dict__", {}).get("optimizer") is optimizer:
                scheduler.optimizer = WithDroppedGroups(optimizer, dropped, scheduler)
                take.acted()
    return result


PATCH = Patch(
    name="empty-group",
    summary="The scheduler raises an error, or before torch 2.10 gives groups the learning rates of others.",
    affects=(Affected(EVERY_RELEASE, "any config", lambda run: True),),
    precondition="a parameter group is empty and the scheduler is built first, as with LoRA under Trainer to 5.0",
    process_hooks=(process.TAKE_OPTIMIZER.on(keep_places),),
    harm=Harm.CRASH,
    often_affects=(
        Affected(
            EVERY_RELEASE,
            "torch is 2.10 or later, and no bias or norm trains, as with LoRA",
            lambda run: run.recipe.lora is not False and not (run.setting("optimizer") or run.setting("scheduler")),
            libraries=("transformers<5.1",),
        ),
    ),
)
