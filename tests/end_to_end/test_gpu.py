"""What only a real GPU can show. `pytest -m gpu` runs these, and every test that takes `on_device`."""

from dataclasses import replace

import pytest
from helpers import stayed_finite
from lightning_run import train_with_lightning
from trainer_run import train_through_a_nan

from ds_gradfix.patches import PATCHES
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.plugin import AUDITED, switch_plugin
from ds_gradfix.verify.harness.ranks import RanksFailed, run_ranks
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.replay.trial import run_trial
from ds_gradfix.verify.scenarios import SCENARIOS
from ds_gradfix.verify.scenarios.streams import HEAD_FITS, TWO_STREAMS, overlapping
from ds_gradfix.verify.streams.check import check_streams
from ds_gradfix.verify.streams.report import PLAIN_USAGE
from ds_gradfix.versions import within

RELEASE = installed_release()

# Each race runs on one NCCL rank, because gloo blocks the host. The ranges are where stock DeepSpeed takes damage.
RACES = {
    "refill": (overlapping(HEAD_FITS, ranks=1), PLAIN_USAGE, ("<=0.14.2", ">=0.17.2,<=0.17.4")),
    "oversized": (overlapping({"reduce_scatter": False}, ranks=1), PLAIN_USAGE, ("<=0.17.4", ">=0.18.5,<=0.19.9")),
    "two-streams": (overlapping(ranks=1), TWO_STREAMS, (">=0.12.3",)),
    "zero3-two-streams": (overlapping(stage=3, ranks=1), TWO_STREAMS, ("<=0.18.7",)),
}
each_race = pytest.mark.parametrize(("case", "usage", "damaged"), RACES.values(), ids=RACES)


def fused_adam_cases():
    """Every replayed scenario of a repair that fits on one GPU, on DeepSpeed's own Adam: FusedAdam, or CPU Adam."""
    repairs = {patch.name for patch in PATCHES if patch.repairs}
    found = {}
    for scenario in SCENARIOS:
        case = replace(scenario.case, ranks=1, fused=True, optimizer="adam")
        if case.frozen_later:
            # Stop before the layer thaws. A flat buffer has one Adam step count, which cannot pause for one layer.
            case = replace(case, steps=2)
        fits = not (case.pipeline or case.experts or case.tensor_parallel)
        if fits and scenario.runner is None and scenario.patch in repairs and scenario.can_run(RELEASE):
            found.setdefault(repr(case), pytest.param(case, id=scenario.id))
    return list(found.values())


def assert_forced_and_cured(stock, patched, damaged):
    assert patched.problems == []
    assert stayed_finite(patched.in_order)
    assert bool(stock.problems) == within(RELEASE, *damaged), stock.problems


@pytest.mark.gpu
@each_race
def test_forced_race(gpus, case, usage, damaged):
    stock, patched = (check_streams(case, plugin, usage, on_device=True)[0] for plugin in (None, {}))
    assert_forced_and_cured(stock, patched, damaged)


@pytest.mark.long
@pytest.mark.any_release
@each_race
def test_forced_race_rehearsal(case, usage, damaged):
    """Runs the code for real GPUs on the modelled device, with late side streams in place of the stalls."""

    def rehearse(plugin):
        from ds_gradfix.verify.streams.accelerator import modelled, watched
        from ds_gradfix.verify.streams.runs import on_hardware

        switch_plugin(plugin)
        with modelled([f"side {number}" for number in range(1, 20)]) as device, watched(device):
            return on_hardware(case, usage, stall_size=2)

    stock, patched = (run_ranks(rehearse, plugin, ranks=1)[0] for plugin in (None, {}))
    assert_forced_and_cured(stock, patched, damaged)
    assert stock.in_order == check_streams(case, None, usage, schedules=0)[0].in_order


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("stage", "offload"), [(2, False), (2, True), (3, False), (3, True), (1, False), (0, False)])
def test_the_audit_passes_deepspeeds_own_adam(on_device, stage, offload, precision):
    case = Case(
        stage=stage,
        precision=precision,
        fused=True,
        offload=offload,
        optimizer="adam",
        weight_decay=0.1,
        accumulation=2,
        ranks=1,
    )
    outcome = run_trial(case, AUDITED, on_device=on_device)
    assert (outcome.problems, outcome.findings, outcome.warnings) == ([], [], []), outcome.traceback
    assert outcome.audit_error is not None and not outcome.audit_failed


@pytest.mark.parametrize("case", fused_adam_cases())
@pytest.mark.slow
def test_scenario_with_fused_adam(on_device, case):
    outcome = run_trial(case, {}, on_device=on_device)
    assert outcome.problems == [], outcome.traceback


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [2, 3])
def test_trainer_with_lora_skips_a_nan_and_goes_on_learning(gpus, stage):
    (logs, (warning,)), _ = run_ranks(train_through_a_nan, stage, seconds=120, on_device=True)
    assert "Step 7 was skipped" in warning and "h.1.attn.c_attn.lora_B" in warning
    assert [entry["skipped_steps"] for entry in logs] == [0] * 6 + [1] * 14
    assert 0 < logs[-1]["loss"] < logs[0]["loss"] and logs[-1]["grad_norm"] <= 0.01 < logs[-1]["grad_norm_pre_clip"]


def step_a_huge_tensor(plugin):
    import torch
    from deepspeed.ops.adam import FusedAdam

    switch_plugin(plugin)
    model = torch.nn.Embedding(2**16, 2**15 + 1, _weight=torch.zeros(2**16, 2**15 + 1, dtype=torch.bfloat16))
    engine = probe.build(Case(stage=2, precision="bf16"), model, FusedAdam(model.parameters(), lr=0.5))
    ends = torch.tensor([0, 2**16 - 1], device=engine.device)
    engine.backward(engine(ends).float().sum())
    engine.step()
    return model.weight[ends].unique().tolist()


@pytest.mark.gpu
def test_a_partition_of_more_than_two_to_the_31_elements(gpus):
    """It takes about 60 GB."""

    def run(plugin):
        try:
            return run_ranks(step_a_huge_tensor, plugin, ranks=1, seconds=400, on_device=True)[0]
        except RanksFailed as failure:
            return str(failure)

    assert run({"audit_every": 0}) == [-0.5]
    assert (run(None) != [-0.5]) == within(RELEASE, "<=0.18.0")


@pytest.mark.gpu
def test_lightning_with_its_own_strategy(gpus):
    """On the CPU, test_frameworks.py has to take out the strategy's check for CUDA."""
    ranks = run_ranks(train_with_lightning, ranks=min(gpus, 2), seconds=300, on_device=True)
    assert {(skipped, finite) for skipped, finite, _ in ranks} == {(1, True)}
