"""On real cards: `pytest -m gpu`. Each test has a rehearsal on the CPU, which shows that its logic holds."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from lightning_run import train_with_lightning

from ds_gradfix.facts import within
from ds_gradfix.patches import PATCHES
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.ranks import run_ranks
from ds_gradfix.verify.scenarios import SCENARIOS, streams
from ds_gradfix.verify.scenarios.streams import HEAD_FITS, TWO_STREAMS, overlapping
from ds_gradfix.verify.streams.check import check_streams
from ds_gradfix.verify.streams.usage import PLAIN_USAGE
from ds_gradfix.verify.trial import run_trial, switch_plugin

RELEASE = installed_release()
# Read at collection, before the CPU rig hides the cards from this process and its children.
DEVICE_VARIABLES = {name: os.environ.get(name) for name in ("DS_ACCELERATOR", "CUDA_VISIBLE_DEVICES")}

# One NCCL rank, because gloo blocks the host. With the releases on which stock DeepSpeed takes damage.
RACES = {
    "refill": (overlapping(HEAD_FITS, ranks=1), PLAIN_USAGE, ("<=0.14.2", ">=0.17.2,<=0.17.4")),
    "oversized": (overlapping({"reduce_scatter": False}, ranks=1), PLAIN_USAGE, ("<=0.17.4", ">=0.18.5,<=0.19.9")),
    "two-streams": (overlapping(ranks=1), TWO_STREAMS, (">=0.12.3",)),
    "zero3-two-streams": (overlapping(stage=3, ranks=1), TWO_STREAMS, ("<=0.18.7",)),
}
each_race = pytest.mark.parametrize(("case", "usage", "damaged"), RACES.values(), ids=RACES)


def fused_adam_cases():
    """Every replayed scenario of a repair that fits on one card, with FusedAdam in place of its own optimizer."""
    repairs = {patch.name for patch in PATCHES if patch.repairs}
    found = {}
    for scenario in SCENARIOS:
        case = replace(scenario.case, ranks=1, fused=True, optimizer="adam")
        if case.frozen_later:
            # Up to the thaw. A flat buffer has one Adam step count, where PyTorch's stands still for a frozen layer.
            case = replace(case, steps=2)
        fits = not (case.pipeline or case.experts or case.tensor_parallel or case.offload)
        if fits and scenario.runner is None and scenario.patch in repairs and scenario.can_run(RELEASE):
            found.setdefault(repr(case), pytest.param(case, id=scenario.id))
    return list(found.values())


@pytest.fixture(scope="module")
def card_count():
    environment = {name: value for name, value in {**os.environ, **DEVICE_VARIABLES}.items() if value is not None}
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(command, env=environment, capture_output=True, check=True, timeout=120).stdout)


@pytest.fixture
def cards(card_count, monkeypatch):
    if not card_count:
        pytest.skip("needs a card")
    for name, value in DEVICE_VARIABLES.items():
        monkeypatch.delenv(name, raising=False)
        if value is not None:
            monkeypatch.setenv(name, value)
    return card_count


def assert_forced_and_cured(stock, patched, damaged):
    assert patched.problems == []
    assert patched.in_order.finite
    assert bool(stock.problems) == within(RELEASE, *damaged), stock.problems


@pytest.mark.gpu
@each_race
def test_forced_race(cards, case, usage, damaged):
    stock, patched = (check_streams(case, plugin, usage, on_device=True)[0] for plugin in (None, {}))
    assert_forced_and_cured(stock, patched, damaged)


@pytest.mark.any_release
@each_race
def test_forced_race_rehearsal(case, usage, damaged):
    """The code for hardware, run in the model. A stall means nothing there, so the side streams are made late."""

    def rehearse(plugin):
        from ds_gradfix.verify.streams.accelerator import modelled, watched
        from ds_gradfix.verify.streams.runs import on_hardware

        switch_plugin(plugin)
        with modelled([f"side {number}" for number in range(1, 20)]) as device, watched(device):
            return on_hardware(case, usage, stall_size=2)

    stock, patched = (run_ranks(rehearse, plugin, ranks=1)[0] for plugin in (None, {}))
    assert_forced_and_cured(stock, patched, damaged)
    assert stock.in_order == check_streams(case, None, usage, schedules=0)[0].in_order


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", streams.SCENARIOS, ids=lambda scenario: scenario.id)
def test_stream_scenario_across_cards(cards, scenario):
    if cards < scenario.case.ranks:
        pytest.skip(f"needs {scenario.case.ranks} cards")
    outcome = scenario.run({}, on_device=True)
    assert outcome.problems == [], outcome.traceback


@pytest.mark.parametrize("case", fused_adam_cases())
@pytest.mark.parametrize("on_device", [pytest.param(True, marks=pytest.mark.gpu), False], ids=["card", "rehearsal"])
def test_scenario_with_fused_adam(request, on_device, case):
    if on_device:
        request.getfixturevalue("cards")
    # The first run on a card compiles the kernel.
    outcome = run_trial(case, {}, seconds=600 if on_device else 30, on_device=on_device)
    assert outcome.problems == [], outcome.traceback


@pytest.mark.gpu
def test_lightning_with_its_own_strategy(cards):
    """On the CPU, test_frameworks.py has to take out the strategy's check for CUDA."""
    assert set(run_ranks(train_with_lightning, ranks=min(cards, 2), seconds=300, on_device=True)) == {(1, True)}
