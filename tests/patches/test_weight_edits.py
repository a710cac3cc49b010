"""An edit to the weights stays, and one that is undone again changes no bit."""

from dataclasses import replace
from unittest import mock

import pytest
from helpers import all_warnings, build, on_ranks

import ds_gradfix
from ds_gradfix.runtime.state import state_of
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import scratch_folder
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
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


def test_a_write_through_data_is_named():
    def work():
        engine = probe.build(BF16, model := probe.make_model((4,)))
        model.layers[0].weight.data.fill_(3)
        probe.train(engine, [1.0])

    (text,) = all_warnings(work)
    assert "the step has undone that" in text and "not through .data" in text


def test_an_edit_stays_right_after_the_audit_has_named_another():
    def work():
        ds_gradfix.apply()
        engine = probe.build(BF16, model := probe.make_model((4,)))
        model.layers[0].weight.data.fill_(3)
        with captured_messages() as warnings:
            probe.train(engine, [1.0])
            with torch.no_grad():
                model.layers[0].weight.fill_(5)
            probe.train(engine, [1.0])
        return probe.read(engine).tolist(), len(warnings)

    assert on_ranks(work) == ([4.0] * 4, 1)


# On the newest releases the flat buffer of a single parameter is a view of it, so that each step counts as a write.
@pytest.mark.parametrize(("stage", "layers"), [(0, 2), (2, 2), (3, 2), (2, 1)])
def test_a_late_edit_stays_and_a_step_without_marks_needs_one_pass(stage, layers):
    def work():
        ds_gradfix.apply()
        engine = probe.build(replace(BF16, stage=stage), model := probe.make_model(*[(4,)] * layers))
        probe.train(engine, *([gradient] * layers for gradient in (float("nan"), -4.0, -4.0)))
        adapter = state_of(engine).adapter
        before = adapter.weight_versions()
        with mock.patch.object(adapter, "weight_versions", wraps=adapter.weight_versions) as looks:
            probe.train(engine, [-4.0] * layers)
        has_marked = adapter.weight_versions() != before
        with torch.no_grad():
            model.layers[0].weight.clamp_(max=2)
        probe.train(engine, [0.5] * layers, [0.5] * layers)
        return looks.call_count, has_marked, probe.read(engine)[:4].tolist()

    passes, has_marked, weights = on_ranks(work)
    assert weights == [1.0] * 4
    assert passes == (2 if layers == 1 and has_marked else 1)
