"""Scenarios for stream races. On the CPU they run in the stream checker, and on a GPU for real."""

from __future__ import annotations

import functools
from typing import Any

from ..replay.case import Case
from ..streams.check import run_stream_trial
from ..streams.report import PLAIN_USAGE, Usage
from .scenario import Scenario

HEAD_FITS = {"reduce_bucket_size": 90}
TWO_STREAMS = Usage(side_layers=("early", "middle"))


def overlapping(zero: dict[str, Any] | None = None, **changes: Any) -> Case:
    """Returns a case with ZeRO-2, bf16 and overlap_comm, whose head is larger than the bucket."""
    defaults: dict[str, Any] = {"stage": 2, "precision": "bf16", "steps": 2}
    return Case(zero={"overlap_comm": True, **(zero or {})}, **{**defaults, **changes})


def race(patch: str, name: str, case: Case, usage: Usage = PLAIN_USAGE, proves: str = "") -> Scenario:
    return Scenario(patch, name, case, runner=functools.partial(run_stream_trial, usage=usage), proves=proves)


# A persistent parameter, and the throughput timer, each synchronize the device between two steps.
_UNTIMED = {"timers": {"throughput": {"enabled": False}}}
_WITHOUT_SYNCS = overlapping({"stage3_param_persistence_threshold": 0}, stage=3, steps=3, config=_UNTIMED)
# On 0.13.2, the backward begins with a host sync. So the race needs a prefetch, which comes in the second step.
_HPZ = {"zero_hpz_partition_size": 2, "stage3_max_reuse_distance": 0}
_NOT_CONTIGUOUS = overlapping({"contiguous_gradients": False}, stage=3, steps=1)

SCENARIOS = [
    race("overlap-comm", "refill", overlapping(HEAD_FITS), proves="order"),
    race("overlap-comm", "oversized", overlapping(), proves="order"),
    race("overlap-comm", "oversized-no-reduce-scatter", overlapping({"reduce_scatter": False}), proves="order"),
    race("overlap-comm", "two-streams", overlapping(), TWO_STREAMS, proves="order"),
    race("overlap-comm", "two-streams-in-turn", overlapping({"overlap_comm": False}), TWO_STREAMS, "no overlap"),
    race("zero3-streams", "early-gather", _WITHOUT_SYNCS, proves="order"),
    race("zero3-streams", "two-streams", overlapping(stage=3, steps=1), TWO_STREAMS, proves="producer"),
    race("zero3-streams", "hpz", overlapping(_HPZ, stage=3), proves="hpz"),
    race("zero3-streams", "unowned-scalar", _NOT_CONTIGUOUS, Usage(scalar_param=True), proves="order"),
]
