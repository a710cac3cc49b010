"""These tests run overlap-comm and zero3-streams on real DeepSpeed, in the stream checker."""

import functools
import json
import logging
import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import stayed_finite
from maintenance.releases import one_reduce_per_rank

from ds_gradfix.runtime.state import state_of
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.plugin import switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.scenarios.streams import HEAD_FITS, TWO_STREAMS, overlapping
from ds_gradfix.verify.streams.check import check_streams
from ds_gradfix.verify.streams.hazards import CONFLICT, REUSE
from ds_gradfix.verify.streams.report import PLAIN_USAGE, Usage
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

RELEASE = installed_release()
NAMES = ["overlap-comm", "zero3-streams"]
ON, OFF = {"enable": NAMES}, {"disable": NAMES}
REFILLS_TOO_EARLY = within(RELEASE, "<=0.14.2", ">=0.17.2,<=0.17.4")
SERIALISES = within(RELEASE, ">=0.17.5,<=0.18.4")  # That hides both races of a single backward stream.
# With a communication dtype of its own, these releases raise on a full bucket or an oversized gradient.
MIXES_UP_DTYPES = within(RELEASE, ">=0.17.2,<=0.18.1")
ONE_BUCKET = {"reduce_bucket_size": 1000}

CASES = {
    "oversized-head": overlapping(),
    "head-fits": overlapping(HEAD_FITS, precision="fp16"),
    "every-weight-oversized": overlapping({"reduce_bucket_size": 12}, precision="fp32"),
    "one-bucket": overlapping(ONE_BUCKET),
    "three-ranks": overlapping(ranks=3, precision="fp16", scale_window=100),
    "one-reduce-per-rank": overlapping(one_reduce_per_rank(installed_release()), ranks=3),
    "no-reduce-scatter": overlapping({"reduce_scatter": False}),
    "not-contiguous": overlapping({"contiguous_gradients": False}),
    "fp32-communication": overlapping(
        ONE_BUCKET if MIXES_UP_DTYPES else {}, communication_dtype="fp32", precision="fp16"
    ),
    "accumulation": overlapping(accumulation=2),
    "offload": overlapping(offload=True),
    "offload-accumulation": overlapping({"contiguous_gradients": False}, offload=True, accumulation=2),
    "stage1": overlapping(stage=1, precision="fp16", accumulation=2),
}
if within(RELEASE, ">=0.17.2"):
    # The blocks' bucket fills up and takes the fp32 one along, which the stem then refills.
    BLOCKS = {
        "enabled": True,
        "dtype": "torch.bfloat16",
        "lower_precision_safe_modules": ["ds_gradfix.verify.replay.model.Block"],
    }
    CASES["two-dtypes"] = overlapping({"reduce_bucket_size": 200}, precision="fp32", config={"torch_autocast": BLOCKS})
# Those releases turn overlap_comm off in stage 1.
NO_SIDE_STREAM = {"stage1"} if within(RELEASE, "<=0.12.6") else set()


@functools.cache
def reports(name, repaired):
    return check_streams(CASES[name], ON if repaired else OFF, schedules=int(repaired))


def problems(of):
    return [problem.text for report in of for problem in report.problems]


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_no_race_is_left_and_nothing_else_changes(name):
    assert problems(reports(name, True)) == []
    for repaired, stock in zip(reports(name, True), reports(name, False)):
        assert repaired.collectives_on_side_streams or name in NO_SIDE_STREAM
        assert repaired.disturbed
        assert stayed_finite(repaired.in_order)
        assert repaired.in_order == stock.in_order
        assert len(repaired.host_syncs) == len(stock.host_syncs)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_no_race_is_left_with_two_backward_streams(name):
    found = check_streams(CASES[name], ON, TWO_STREAMS, schedules=1)
    assert problems(found) == []
    assert [report.in_order for report in found] == [report.in_order for report in reports(name, True)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "usage"),
    [
        (overlapping(), Usage(side_layers=("head", "optional"))),  # The second stream allocates the buffers.
        (overlapping(), Usage(own_stream=True)),
        (overlapping(stage=3, precision="fp16"), Usage(own_stream=True)),
        (overlapping({"overlap_comm": False}, stage=3, steps=1), TWO_STREAMS),
        # In these two, other patches write gradients as well.
        (overlapping(stage=3, offload=True, accumulation=2, unused="last_micro"), PLAIN_USAGE),
        (overlapping(offload=True, accumulation=3, unused="last_micro"), PLAIN_USAGE),
    ],
    ids=["side-stream-first", "own-stream", "zero3-own-stream", "zero3-no-overlap", "zero3-offload", "unused-layer"],
)
def test_other_uses_of_streams(case, usage):
    # nonfinite-skip spares ZeRO-3 its overflow scan, which has a race of its own.
    assert problems(check_streams(case, {"disable": ["nonfinite-skip"]}, usage, schedules=1)) == []


def test_symptom_nan_at_step_2():
    found = check_streams(overlapping(), None, schedules=1)
    (late,) = found[0].disturbed.values()
    released_early = within(RELEASE, "<=0.18.9") and not SERIALISES
    assert math.isfinite(late.losses[0])
    assert math.isnan(late.losses[1]) == released_early
    assert any(hazard.kind == REUSE for report in found for hazard in report.hazards) == released_early


def test_symptom_finite_wrong_result():
    report = check_streams(overlapping(HEAD_FITS), None, schedules=1)[0]
    (late,) = report.disturbed.values()
    assert stayed_finite(late)
    assert (late.losses[1] != report.in_order.losses[1]) == REFILLS_TOO_EARLY
    refills = [each for each in report.hazards if each.kind == CONFLICT and each.first.function == "average_tensor"]
    assert bool(refills) == REFILLS_TOO_EARLY
    assert all(each.second.file.endswith("stage_1_and_2.py") for each in refills)


@pytest.mark.long
def test_overlap_is_no_lower_than_on_a_release_with_the_fix(monkeypatch):
    script = Path(__file__).parents[2] / "benchmarks" / "overlap.py"
    monkeypatch.syspath_prepend(script.parent)
    command = [sys.executable, str(script), "--deepspeed", "0.20.4", "--json", "--stock-only"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    yardsticks = json.loads(output.splitlines()[-1])
    assert len(yardsticks) >= 4
    settings = runpy.run_path(str(script))["settings"]()
    for row in yardsticks:
        case = overlapping(settings[row["name"]])
        assert check_streams(case, {}, schedules=0)[0].overlap >= row["stock"]["overlap"] > 0, row


def test_only_oversized_gradients_are_held():
    head_bytes = 7 * 11 * 2
    assert reports("oversized-head", True)[0].held_bytes == head_bytes
    assert reports("head-fits", True)[0].held_bytes == 0


def test_a_pipeline_that_asks_for_overlap_is_left_alone():
    def train(plugin):
        from ds_gradfix.verify.replay.trainee import Trainee
        from ds_gradfix.verify.streams.accelerator import modelled

        logging.disable()  # pytest raises on a malformed log call that old releases make.
        switch_plugin(plugin)
        with modelled():
            trainee = Trainee(overlapping(stage=1, precision="fp16", pipeline=2, accumulation=2))
            trainee.step(0)
        return {name: part.tolist() for name, (_, part) in trainee.snapshot().masters.items()}

    assert run_ranks(train, ON) == run_ranks(train, OFF)


def test_a_synchronous_accelerator_gets_no_hooks_and_the_same_weights():
    def train():
        from ds_gradfix.verify.replay.trainee import Trainee

        switch_plugin(ON)
        trainee = Trainee(CASES["oversized-head"])
        for index in range(trainee.case.steps):
            trainee.step(index)
        state = state_of(trainee.engine)
        hooked = [context for chain in state.chains.values() for _, context in chain]
        weights = {name: part.tolist() for name, (_, part) in trainee.snapshot().masters.items()}
        return any(context is state.contexts["overlap-comm"] for context in hooked), weights

    assert run_ranks(train) == [(False, report.in_order.weights) for report in reports("oversized-head", True)]
