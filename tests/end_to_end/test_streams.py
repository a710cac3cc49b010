"""The plugin's own work is ordered with DeepSpeed's streams. On a GPU, stalls force any race that is left."""

import math
from dataclasses import replace

import pytest

from ds_gradfix.callbacks.auditor import Audit
from ds_gradfix.compat import fp32_reduction
from ds_gradfix.patches import _held_gradients
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import InjectedFault
from ds_gradfix.verify.scenarios.streams import TWO_STREAMS, overlapping
from ds_gradfix.verify.streams.check import check_in_rank
from ds_gradfix.verify.streams.report import PLAIN_USAGE

UNAUDITED = {"audit_every": 0}  # An audited step reads from the device, which can hide a race.
ROUTED = overlapping(routed=True, accumulation=2)
UNUSED = overlapping(unused="step", optimizer="adam", steps=3)
BAD_STEP = overlapping(fault=InjectedFault(math.nan), steps=3)


def hold_on_host():
    _held_gradients.MOST_BYTES = 0


def widen_reduction():
    def start(audit):
        audit.adapter.widens_reduction = True
        usual(audit)

    usual, Audit.start = Audit.start, start
    fp32_reduction._CHUNK = 16


# Each has its case, settings and usage, what to do first, and a patch that must have acted.
RUNS = {
    "waiting-gradients": (ROUTED, UNAUDITED, TWO_STREAMS, None, "routed-experts"),
    "gradients-on-host": (ROUTED, UNAUDITED, TWO_STREAMS, hold_on_host, "routed-experts"),
    "unused": (UNUSED, UNAUDITED, PLAIN_USAGE, None, "unused-params"),
    "unused-offload": (replace(UNUSED, offload=True), UNAUDITED, PLAIN_USAGE, None, "unused-params"),
    "fp32-reduction": (overlapping(steps=3), {}, TWO_STREAMS, widen_reduction, None),
    "fp32-reduction-zero3": (overlapping(stage=3), {}, PLAIN_USAGE, widen_reduction, None),
    "second-run": (BAD_STEP, UNAUDITED, PLAIN_USAGE, None, None),
    "second-run-zero3": (replace(BAD_STEP, stage=3), UNAUDITED, PLAIN_USAGE, None, None),
    "audit-zero3": (overlapping({"stage3_max_reuse_distance": 0}, stage=3), {}, PLAIN_USAGE, None, None),
}


def check(name, on_device):
    case, plugin, usage, prepare, _ = RUNS[name]
    if prepare:
        prepare()
    return check_in_rank(case, plugin, usage, 2, on_device)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_no_order_of_the_streams_changes_a_bit(name, on_device):
    reports, patch = run_ranks(check, name, on_device, seconds=180, on_device=on_device), RUNS[name][-1]
    assert [problem for report in reports for problem in report.problems] == []
    assert not any(each.accused for report in reports for each in (report.in_order, *report.disturbed.values()))
    assert patch is None or any(report.acted.get(patch) for report in reports)
