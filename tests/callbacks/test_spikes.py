"""A spike is named with its batch and its layers, and with skip_spikes it is skipped."""

import math
import random
from dataclasses import replace

import pytest
from helpers import all_warnings, on_ranks

import ds_gradfix
from ds_gradfix.errors import SettingsError
from ds_gradfix.runtime.lifecycle import read_settings
from ds_gradfix.step.recent import RecentNorms, spike_size
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks, scratch_folder
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import FAMILIES

CASE = Case(stage=2, clip=1.0, accumulation=2)


def built(case):
    import torch

    model = probe.make_model((6,), (6,), value=1.0)
    return probe.build(case, model, torch.optim.SGD(model.parameters(), 1e-3))


def train(engine, gains):
    """Each gain is on the second layer, in the last micro-batch of rank 1."""
    reasons = []
    for gain in gains:
        calm = [[0.1, 0.1]] * (engine.gradient_accumulation_steps() - 1)
        probe.train(engine, *calm, [0.1, 0.1 * (gain if probe.rank() == 1 else 1)])
        reasons.append(ds_gradfix.last_step(engine).skip_reason)
    return reasons


@pytest.mark.parametrize("case", [CASE, replace(CASE, stage=0)], ids=["zero2", "plain"])
def test_the_warning_gives_the_size_the_batch_and_the_layer(case):
    (text,) = all_warnings(lambda: train(built(case), [1] * 22 + [4001, 1]))
    headline, batch, layers, outcome = text.split("\n  ")
    assert headline == "Spike in step 23: the gradient norm is 245.2, 708 times the recent 0.346."
    assert "on rank 1, in micro-batch 2 of 2" in batch and layers == "Its largest parts are in layers.1.weight (100%)."
    assert outcome.startswith("It was clipped to 1 and applied.")


def spikes_among(norms, clip_limit=1.0):
    recent, found = RecentNorms(), []
    for step, norm in enumerate(norms):
        if spike_size(norm, recent.typical, clip_limit):
            found.append(step)
        recent.add(norm, clip_limit, skipped=False)
    return found


@pytest.mark.parametrize("informative", [0.03, 0.3])
@pytest.mark.parametrize("idle", [0.0, 1e-5])
def test_grpo_is_quiet(informative, idle):
    """Most groups have equal rewards, and so no gradient but that of the KL term."""
    chance = random.Random(0)
    norms = [chance.lognormvariate(-0.5, 0.6) if chance.random() < informative else idle for _ in range(2000)]
    assert spikes_among(norms) == []


def test_the_first_steps_and_a_warm_up_are_quiet():
    assert spikes_among([0.01, 300, 0.5, 80, *(0.01 * 1.1**step for step in range(100))]) == []


@pytest.mark.any_release
@pytest.mark.parametrize("family", ["plain", "fused", "bf16-optimizer", "zero1", "zero3-offload"])
def test_a_spike_is_skipped_on_all_ranks_and_the_loss_scale_stays(family):
    def work():
        ds_gradfix.apply(skip_spikes=10)
        engine = built(replace(FAMILIES[family], ranks=2, clip=1.0))
        train(engine, [1] * 20)
        before, scale = probe.read(engine).tolist(), ds_gradfix.last_step(engine).loss_scale
        reasons, unmoved = train(engine, [100]), probe.read(engine).tolist() == before
        reasons += train(engine, [5])
        return reasons, unmoved, ds_gradfix.last_step(engine).loss_scale == scale, engine.skipped_steps

    assert run_ranks(work) == [(["spike", None], True, True, 1)] * 2


def test_it_gives_way_to_a_lasting_rise():
    def work():
        ds_gradfix.apply(skip_spikes=10)
        return train(built(replace(CASE, accumulation=1)), [1] * 100 + [200] * 30)

    assert [step for step, reason in enumerate(on_ranks(work)) if reason] == [100, 101, 102, 103, 104]


@pytest.mark.parametrize(("damage", "reason"), [(None, "spike"), ("{", None)])
def test_the_history_survives_a_resume(damage, reason):
    def work():
        import torch

        ds_gradfix.apply(skip_spikes=10, audit_every=0)
        train(engine := built(CASE), [1] * 20)
        engine.save_checkpoint(str(scratch_folder()), "tag")
        if damage and probe.rank() == 0:
            (scratch_folder() / "tag" / "ds_gradfix_norms.json").write_text(damage)
        torch.distributed.barrier()
        with captured_messages() as warnings:
            (engine := built(CASE)).load_checkpoint(str(scratch_folder()))
        return train(engine, [500]), len(warnings)

    assert run_ranks(work) == [([reason], bool(damage)), ([reason], 0)]


def test_a_spike_is_seen_right_after_a_resume():
    def work():
        train(engine := built(CASE), [1] * 20)
        engine.save_checkpoint(str(scratch_folder()))
        (engine := built(CASE)).load_checkpoint(str(scratch_folder()))
        train(engine, [4001])

    (text,) = all_warnings(work)
    assert text.startswith("Spike in step 21:") and "skip_spikes" not in text


@pytest.mark.parametrize("value", [1, 0.5, -3, "nan", "inf", True, "ten"])
def test_a_factor_that_makes_no_sense_is_refused(value):
    with pytest.raises(SettingsError, match="takes a factor above 1"):
        read_settings({"skip_spikes": value})


def test_a_nan_loss_is_named_with_its_micro_batch():
    (text,) = all_warnings(lambda: train(built(CASE), [1, math.nan]))
    assert text.split("\n  ")[1].startswith("It repeats on rank 1, in micro-batch 2")
    assert max(map(len, text.split("\n"))) < 120
