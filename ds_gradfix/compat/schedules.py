"""DeepSpeed's own learning-rate schedules."""

from __future__ import annotations

import copy
import gc
import importlib
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..utils.lazy import torch
from ..utils.shadow import shadowed
from .engine import Engine

WARMUPS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")
DEFAULT_MAX_RATE = 0.001


def all_schedulers() -> list[Any]:
    """Finds the schedulers of this process that derive from one of torch's or DeepSpeed's. It visits every object."""
    deepspeeds, torchs = importlib.import_module("deepspeed.runtime.lr_schedules"), torch.optim.lr_scheduler
    kinds = (
        torchs.LRScheduler,
        torchs.ReduceLROnPlateau,
        *(vars(deepspeeds)[name] for name in deepspeeds.VALID_LR_SCHEDULES),
    )
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def given_to(raw_engine: Any) -> Any:
    """Returns the script's `lr_scheduler` argument, which may be of any class."""
    return raw_engine.client_lr_scheduler


def without_configured_scheduler(config: Any, passed: object) -> AbstractContextManager[None]:
    """Hides the scheduler of DeepSpeed's parsed config, if the script has passed one of its own."""
    return nullcontext() if passed is None or config is None else shadowed(config, scheduler_name=None)


def planned_rate(scheduler: Any, step: int) -> float:
    """Returns the first group's learning rate at that count of one of DeepSpeed's schedulers."""
    with shadowed(scheduler, last_batch_iteration=step):
        return float(scheduler.get_lr()[0])


def is_unstarted_warmup(scheduler: Any) -> bool:
    """A subclass may compute learning rates of its own, so it does not count."""
    kind = type(scheduler)
    is_warmup = kind.__module__ == "deepspeed.runtime.lr_schedules" and kind.__name__ in WARMUPS
    return is_warmup and scheduler.last_batch_iteration < 0


def count_of_rates(scheduler: Any) -> int | None:
    """Says to how many groups one of DeepSpeed's own schedulers gives a learning rate. It is None for any other."""
    if type(scheduler).__module__ != "deepspeed.runtime.lr_schedules":
        return None
    started = copy.copy(scheduler)
    started.last_batch_iteration = max(0, scheduler.last_batch_iteration)
    return len(started.get_lr())


def groups_ahead_of_warmup(engine: Engine) -> dict[int, float]:
    """Before a warm-up begins, maps each group that is not at its first learning rate to that learning rate."""
    scheduler = engine.scheduler
    # Trainer fills in 0 steps where there is to be no warm-up.
    if not is_unstarted_warmup(scheduler) or engine.section("scheduler").get("params", {}).get("warmup_num_steps") == 0:
        return {}
    groups = scheduler.optimizer.param_groups
    rates = vars(scheduler).get("min_lrs") or [0.0] * len(groups)
    return {index: rate for index, (group, rate) in enumerate(zip(groups, rates)) if float(group["lr"]) != rate}


def set_learning_rates(scheduler: Any, rates: Mapping[int, float]) -> None:
    groups = scheduler.optimizer.param_groups
    for index, rate in rates.items():
        groups[index]["lr"] = groups[index]["lr"] * 0 + rate  # A tensor must stay a tensor.
    scheduler._last_lr = [group["lr"] for group in groups]
