"""An edit to the weights stays, and one that is undone again changes no bit."""

import math
from dataclasses import replace

import pytest
from helpers import all_warnings, build, on_ranks

import ds_gradfix
from ds_gradfix.runtime.state import state_of
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import scratch_folder
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.replay.trial import run_trial
from ds_gradfix.verify.scenarios import FAMILIES

pytestmark = pytest.mark.any_release
BF16 = Case(stage=2, precision="bf16")


@pytest.mark.parametrize("family", ["unfused", "bf16-optimizer", "zero2-offload", "zero3-offload", "pipeline"])
def test_an_edit_stays_and_a_swap_leaves_no_trace(family):
    case = replace(FAMILIES[family], steps=2)
    edited, swapped, untouched = (
        run_trial(each, AUDITED) for each in (replace(case, edit_at=1), replace(case, edit_at=1, edit="swap"), case)
    )
    assert edited.problems == swapped.problems == [] and edited.warnings == swapped.warnings == []
    assert swapped.digest == untouched.digest != edited.digest


def test_a_small_edit_that_is_subtracted_again_keeps_stocks_bits():
    def work(plugin):
        switch_plugin(plugin)
        trainee = build(BF16)
        for step in range(3):
            with torch.no_grad():
                for param in trainee.model.parameters():
                    param.add_(0.004).sub_(0.004)
            trainee.step(step)
        return [each.tolist() for each in trainee.adapter.masters()]

    assert on_ranks(work, {}) == on_ranks(work, None)


def test_one_new_row_of_a_large_table_stays_also_in_a_checkpoint():
    def work():
        ds_gradfix.apply()
        engine = probe.build(BF16, model := probe.make_model((4000, 2), value=1.0))
        with torch.no_grad():
            model.layers[0].weight[-1] = 0.5
        engine.save_checkpoint(str(scratch_folder()))
        (engine := probe.build(BF16, probe.make_model((4000, 2)))).load_checkpoint(str(scratch_folder()))
        probe.train(engine, [0.25])
        return probe.read(engine)[-3:].tolist()

    assert on_ranks(work) == [0.75, 0.25, 0.25]


def test_a_small_parameter_under_zero3_is_edited_as_it_is():
    def work():
        ds_gradfix.apply()
        engine = probe.build(Case(stage=3), model := probe.make_model((4,)))
        probe.train(engine, [-8.0])
        with torch.no_grad():
            model.layers[0].weight.clamp_(max=2)
        probe.train(engine, [1.0])
        return probe.read(engine).tolist()

    assert on_ranks(work) == [1.0] * 4


def test_an_embedding_that_renormalises_keeps_stocks_bits():
    def work(plugin):
        switch_plugin(plugin)
        table = torch.nn.Embedding(4, 2, max_norm=1.0, _weight=torch.full((4, 2), 3.0))
        engine = probe.build(BF16, table)
        engine.backward(engine(torch.tensor([probe.rank()])).sum())
        engine.step()
        return table.weight.tolist()

    assert on_ranks(work, {}) == on_ranks(work, None)


def test_the_audit_names_an_edit_that_is_undone():
    def work():
        engine = probe.build(BF16, model := probe.make_model((4,)))
        model.layers[0].weight.data.fill_(3)
        probe.train(engine, [1.0])

    (text,) = all_warnings(work, settings={"disable": ["weight-edits"]})
    assert "the step has undone that" in text and "weight-edits" in text


@pytest.mark.long
@pytest.mark.parametrize("family", ["fused", "unfused", "bf16-optimizer", "zero1", "zero2-offload", "zero3-offload"])
def test_a_write_through_data_outlasts_a_skipped_step_and_a_swap_through_it_leaves_no_trace(family):
    def trained(edit):
        engine = probe.build(FAMILIES[family], model := probe.make_model((6,), (6,), value=1.0))
        for gradient in (0.001, 0.001, float("nan"), 0.001):
            if gradient != gradient:
                edit(model.layers[1].weight)
            probe.train(engine, [gradient] * 2)
        return torch.cat([each.detach() for each in state_of(engine).adapter.masters()]), probe.read(engine)

    def swap(weight):
        saved, weight.data = weight.data.clone(), torch.zeros_like(weight)
        weight.data = saved

    def work():
        switch_plugin(AUDITED)
        with captured_messages() as warnings:
            untouched, swapped, edited = map(trained, (id, swap, lambda weight: weight.data.fill_(0.25)))
        assert all(map(torch.equal, untouched, swapped)) and not any("Audit" in text for text in warnings)
        assert torch.allclose(edited[1][6:], torch.tensor(0.249), atol=5e-4) and edited[1][:6].equal(untouched[1][:6])

    on_ranks(work)


def test_a_skipped_step_takes_an_edit_to_the_master_weights_too():
    fault = InjectedFault(math.inf, step=0, param="head.weight")
    assert run_trial(Case(stage=1, steps=2, edit_at=0, fault=fault), AUDITED).verdict == "right"
