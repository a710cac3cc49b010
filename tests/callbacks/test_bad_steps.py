"""A skipped step is explained, and a run that skips every step is stopped."""

import logging
import math
import os
from dataclasses import replace

import pytest
from helpers import build, on_ranks, train, warnings_of

import ds_gradfix
from ds_gradfix.utils.naming import grouped
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks, scratch_folder
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.scenarios import CLIP, FAMILIES

pytestmark = pytest.mark.any_release
TRACING = {"disable": "second-run"}


def nan_forward(rank, steps=None):
    """Makes the middle layer's output NaN, on one rank."""

    def adjust(model):
        forward, calls = model.middle.forward, iter(range(10**6))

        def spoiled(x):
            due = steps is None or next(calls) in steps
            return forward(x) * (math.nan if due and os.environ["RANK"] == str(rank) else 1)

        model.middle.forward = spoiled

    return adjust


def test_names_are_grouped():
    names = [f"layers.{index}.{kind}.lora_A" for index in range(200) for kind in ("q", "v")]
    assert grouped([*names, "head2.0.bias"]) == "layers.*.q.lora_A (200), layers.*.v.lora_A (200), head2.0.bias"
    assert grouped("abcdefgh").endswith("e, f and 2 more")


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_a_skipped_step_names_the_parameter(family):
    case = replace(FAMILIES[family], scale_window=None, clip=CLIP, fault=InjectedFault(math.nan, param="stem.bias"))
    (text,) = warnings_of(case)
    assert "Step 2 was skipped" in text and "loss was finite on every rank" in text
    assert f"in {'0' if case.pipeline else 'stem'}.bias." in text


def test_an_overflow_that_the_loss_scale_explains_is_quiet():
    assert warnings_of(replace(FAMILIES["zero1"], fault=InjectedFault(math.inf))) == []


@pytest.mark.parametrize("family", ["plain", "zero1", "zero3"])
def test_without_a_second_run_a_second_nan_names_the_rank_and_the_module(family):
    first, second = warnings_of(replace(FAMILIES[family], steps=5), TRACING, adjust=nan_forward(1, steps=(1, 3)))
    assert "loss was already non-finite on rank 1:" in first and "first appeared" not in first
    assert "Step 4" in second and "first appeared on rank 1, in the forward of middle (Block)." in second


def test_a_nan_from_a_backward_names_the_module():
    def adjust(model):
        model.late.forward = lambda x: x + (x - x.detach()).sqrt() * model.late.weight.sum()  # Its slope at 0 is inf.

    _, second = warnings_of(Case(stage=2, steps=2), TRACING, adjust=adjust)
    assert "loss was finite" in second and "first appeared on ranks 0, 1, in the backward of late (Block)." in second


def test_a_nan_in_a_pipeline_is_traced_to_its_stage():
    _, second = warnings_of(replace(FAMILIES["pipeline"], steps=2), adjust=nan_forward(1))
    assert "first appeared on rank 1, in the forward of 3 (Block)." in second


def error_of_endless_nan(case, **settings):
    def work():
        ds_gradfix.apply(**settings)
        trainee = build(case, adjust=nan_forward(1))
        before = trainee.snapshot().weights
        try:
            for step in range(case.steps):
                trainee.step(step)
        except ds_gradfix.GradfixError as error:
            after = trainee.snapshot().weights
            assert all((before[name][1] == after[name][1]).all() for name in before)
            return str(error)

    first, *others = run_ranks(work, ranks=case.ranks)
    assert all(other == first for other in others)
    return first


@pytest.mark.parametrize("family", ["plain", "bf16-optimizer", "zero3", "pipeline"])
def test_a_run_that_skips_every_step_stops_alike_on_every_rank(family):
    text = error_of_endless_nan(replace(FAMILIES[family], steps=6), max_skipped_steps=5)
    assert "stops at step 5: 5 steps in a row" in text and "on rank 1, in " in text and "in the forward of" in text


def test_the_default_is_50_and_0_is_never():
    assert "stops at step 50:" in error_of_endless_nan(Case(steps=51))
    assert (
        error_of_endless_nan(Case(stage=2, precision="fp16", scale_window=100, steps=51), max_skipped_steps=0) is None
    )


def test_a_loss_scale_at_its_minimum_gets_the_diagnosis():
    text = error_of_endless_nan(Case(stage=2, precision="fp16", scale_window=100, steps=20))
    assert "stops at step 8" in text and "at its minimum of 1" in text and "forward of middle" in text


def test_a_falling_loss_scale_is_not_a_stall():
    fp16 = {"enabled": True, "initial_scale_power": 45, "hysteresis": 1}
    case = Case(stage=2, precision="fp16", steps=32, config={"fp16": fp16})

    def work():
        ds_gradfix.apply(max_skipped_steps=3)
        with captured_messages() as warnings:
            engine = train(case).engine
        return warnings, engine.skipped_steps, engine.was_step_applied()

    warnings, skipped, applied = on_ranks(work)
    assert warnings == [] and skipped > 20 and applied


def test_the_trace_comes_off_again(monkeypatch):
    monkeypatch.setattr("ds_gradfix.callbacks.bad_steps.TRACED_STEPS", 2)

    def work():
        ds_gradfix.apply(audit_every=0)  # The audit's hooks would be counted too.
        trainee, counts = build(Case(fault=InjectedFault(math.nan))), []
        for step in range(5):
            trainee.step(step)
            counts.append(len(trainee.model.head.weight._backward_hooks or ()))
        return counts

    assert on_ranks(work) == [0, 1, 1, 0, 0]


def test_the_clip_limit_is_shown_with_its_source_and_again_after_a_resume():
    def work(settings):
        ds_gradfix.apply(**settings)
        case = Case(stage=2, clip=1.0, steps=1, resume_at=1, resume_clip=0.25)
        train(case).engine.save_checkpoint(str(scratch_folder()))
        with captured_messages(logging.INFO) as texts:
            build(case, first_step=1).engine.load_checkpoint(str(scratch_folder()))
        return texts

    block, resumed = on_ranks(work, {})
    assert block.endswith("clip limit: 0.25, from gradient_clipping in the DeepSpeed config")
    assert resumed == "Resumed at step 1; clip limit: 0.25, from gradient_clipping in the DeepSpeed config"
    _, finding, resumed = on_ranks(work, {"disable": "resume-clip-limit"})
    assert "the load has changed the clip limit from 0.25 to 1" in finding and "resume-clip-limit" in finding
    assert "clip limit: 1, from the checkpoint, although the config says 0.25" in resumed
