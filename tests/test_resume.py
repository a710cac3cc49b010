"""Every way of loading brings the weights that were asked for, and a whole load goes on as if nothing had stopped."""

from dataclasses import replace

import pytest
from helpers import all_warnings, build, train
from maintenance.search import classify, is_valid

import ds_gradfix
from ds_gradfix.facts import within
from ds_gradfix.verify.harness.ranks import scratch_folder
from ds_gradfix.verify.replay import muon
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.replay.closed_form import WHOLE_GRADIENTS
from ds_gradfix.verify.scenarios import FAMILIES

pytestmark = pytest.mark.any_release

WAYS = {
    "whole": dict(earlier_tag=True),
    "weights": dict(load="weights", earlier_tag=True),
    "module": dict(load="module", saved_ranks=1),
    "universal": dict(load="universal", saved_ranks=1, groups=1),
}
# As docs/limits.md lists them.
STOCK_CRASHES = {
    ("plain", "module"): ("<=0.15.4",),
    ("zero3-offload", "module"): ("<=0.18.9",),
    ("bf16-optimizer", "universal"): ("==0.17.6",),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["plain", "unfused", "bf16-optimizer", "zero2-offload", "zero3-offload"])
def test_the_weights_and_the_next_step_are_right(family, way, release):
    case = replace(
        FAMILIES[family], optimizer="adam", scheduler="WarmupDecayLR", resume_at=2, **{"groups": 2, **WAYS[way]}
    )
    if not is_valid(case, release):
        case = replace(case, saved_ranks=None)
    if not is_valid(case, release):
        pytest.skip("DeepSpeed has no such load")
    kind, outcome = classify(case)
    is_loud = within(release, *STOCK_CRASHES.get((family, way), ()))
    assert kind == ("stock fails too" if is_loud else "right"), (outcome, outcome.traceback, outcome.findings)


def test_split_zero3_weights_of_other_groups_are_named_and_not_mixed_up(release):
    case = Case(stage=3, tensor_parallel=2, steps=1)
    if not within(release, ">=0.13.0,<=0.19.8"):
        pytest.skip("the plugin leaves this load to DeepSpeed")

    def work():
        train(case).engine.save_checkpoint(str(scratch_folder()))
        build(replace(case, groups=2)).engine.load_checkpoint(str(scratch_folder()), load_module_only=True)

    assert any("the loaded weights differ from the saved ones" in text for text in all_warnings(work))


@pytest.mark.parametrize(("saver", "warns"), [(None, True), ({"observe": True}, True), ({}, False)])
def test_a_repair_that_alters_stocks_run_says_so_once(saver, warns, release):
    case = Case(stage=2, clip=1.0, steps=1, zero=WHOLE_GRADIENTS, config=muon.CONFIG)
    if not within(release, muon.HAS_MUON):
        pytest.skip("Muon came with 0.17.6")

    def work():
        ds_gradfix.unapply()
        if saver is not None:
            ds_gradfix.apply(**saver, audit_every=1000)
        muon.measure(case)[0].save_checkpoint(str(scratch_folder()))
        ds_gradfix.apply(observe=False)
        engine = muon.measure(case)[0]
        engine.load_checkpoint(str(scratch_folder()))
        engine.load_checkpoint(str(scratch_folder()))

    assert sum("several times larger" in text and "(muon-clipping)" in text for text in all_warnings(work)) == warns


def test_an_ordinary_resume_from_stock_is_quiet():
    def work():
        ds_gradfix.unapply()
        train(Case(stage=2, steps=1)).engine.save_checkpoint(str(scratch_folder()))
        ds_gradfix.apply()
        build(Case(stage=2)).engine.load_checkpoint(str(scratch_folder()))

    assert all_warnings(work) == []
