"""DeepSpeed's own learning-rate schedules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

WARMUPS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")
DEFAULT_MAX_RATE = 0.001


def is_unstarted_warmup(scheduler: Any) -> bool:
    """A subclass may have rates of its own, so it does not count."""
    kind = type(scheduler)
    is_warmup = kind.__module__ == "deepspeed.runtime.lr_schedules" and kind.__name__ in WARMUPS
    return is_warmup and scheduler.last_batch_iteration < 0


def put_first_rates_in_force(scheduler: Any) -> bool:
    """Those that newer releases start with. Returns whether any group had another."""
    groups = scheduler.optimizer.param_groups
    rates = list(vars(scheduler).get("min_lrs") or [0.0] * len(groups))
    differing = [(group, rate) for group, rate in zip(groups, rates) if float(group["lr"]) != rate]
    for group, rate in differing:
        group["lr"] = group["lr"] * 0 + rate  # it may be a tensor
    if differing:
        scheduler._last_lr = [group["lr"] for group in groups]
    return bool(differing)


def set_peak_rates(scheduler: Any, rates: Sequence[float]) -> bool:
    """Of a WarmupLR. Returns whether it had others."""
    if list(map(float, scheduler.max_lrs)) == list(rates) or len(rates) != len(scheduler.max_lrs):
        return False
    scheduler.max_lrs = list(rates)
    scheduler.delta_lrs = [peak - lowest for peak, lowest in zip(rates, scheduler.min_lrs)]
    return True


def peak_rates(scheduler: Any) -> set[float]:
    return set(map(float, vars(scheduler).get("max_lrs", ())))
