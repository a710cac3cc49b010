"""Trains inside one rank: once in order, and again under each disturbed schedule."""

from __future__ import annotations

import statistics
from typing import Any

from ...utils.shadow import shadowed
from ..harness.plugin import times_acted
from ..replay.case import Case
from .accelerator import modelled, watched
from .forcing import PRESSURES, STALL_SIZE, Pressure, held_in_order
from .report import StreamReport, Usage
from .workload import Workload


def in_the_model(case: Case, usage: Usage, schedules: int | None) -> StreamReport:
    with modelled() as device:
        workload, overlaps = Workload(case, usage), list[float]()
        engine, syncs_before = workload.trainee.engine, len(device.clocks.host_syncs)
        backward = engine.backward

        def measured_backward(*args: Any, **kwargs: Any) -> Any:
            with device.measure_overlap(overlaps):
                return backward(*args, **kwargs)

        with shadowed(engine, backward=measured_backward), watched(device):
            workload.train()
        host_syncs = device.clocks.host_syncs[syncs_before:]
        report = _report(workload)
    # Hazards come from this run alone: a queue of late kernels keeps storages alive, and so moves their release.
    report.hazards = list(device.memory.hazards)
    report.overlap = statistics.fmean(overlaps) if overlaps else 0.0
    report.host_syncs = host_syncs
    report.held_bytes = device.memory.peak_held
    report.collectives_on_side_streams = device.collectives_on_side_streams

    default, *sides = (stream.name for stream in device.clocks.streams if not stream.internal)
    choices = dict.fromkeys([tuple(sides), *((name,) for name in (default, *sides))])
    for late in [names for names in choices if names][:schedules]:
        with modelled(late) as device:
            workload = Workload(case, usage)
            with watched(device):
                workload.train()
            report.disturbed[f"{' and '.join(late)} running late"] = workload.result()
    return report


def on_hardware(case: Case, usage: Usage, stall_size: int = STALL_SIZE) -> StreamReport:
    workload = Workload(case, usage)
    with held_in_order():
        workload.train()
    report = _report(workload)
    for name, apply_pressure in PRESSURES.items():
        workload = Workload(case, usage)
        with apply_pressure(Pressure(workload, stall_size)):
            workload.train()
        report.disturbed[name] = workload.result()
    return report


def _report(workload: Workload) -> StreamReport:
    return StreamReport(workload.result(), acted=times_acted(workload.trainee.engine))
