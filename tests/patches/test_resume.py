"""Every way of loading brings the weights that were asked for, and a whole load goes on as if nothing had stopped."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
from helpers import all_warnings, build, on_ranks, train
from maintenance.search import classify, is_valid

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import RanksFailed, run_ranks, scratch_folder
from ds_gradfix.verify.replay import muon
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.replay.closed_form import WHOLE_GRADIENTS
from ds_gradfix.verify.scenarios import FAMILIES
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

WAYS = {
    "whole": dict(earlier_tag=True),
    "weights": dict(load="weights", earlier_tag=True),
    "module": dict(load="module", saved_ranks=1),
    "universal": dict(load="universal", saved_ranks=1, groups=1),
}
MODULE_ONLY = {"load_module_only": True}
ARGUMENTS = [{}, MODULE_ONLY, {"load_optimizer_states": False}]
# Stock crashes in these loads, on these releases.
STOCK_CRASHES = {
    ("plain", "module"): ("<=0.15.4",),
    ("zero3-offload", "module"): ("<=0.18.9",),
    ("bf16-optimizer", "universal"): ("==0.17.6",),
}


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["plain", "unfused", "bf16-optimizer", "zero2-offload", "zero3-offload"])
def test_the_weights_and_the_next_step_are_right(family, way, release, known_miss):
    case = replace(
        FAMILIES[family], optimizer="adam", scheduler="WarmupDecayLR", resume_at=2, **{"groups": 2, **WAYS[way]}
    )
    if not is_valid(case, release):
        case = replace(case, saved_ranks=None)
    if not is_valid(case, release):
        pytest.skip("DeepSpeed has no such load")
    kind, outcome = classify(case)
    assert kind in ("right", "stock fails too"), (outcome, outcome.traceback, outcome.findings)
    known_miss(within(release, *STOCK_CRASHES.get((family, way), ())), f"stock stops too: {outcome}")
    assert kind == "right", outcome.traceback


reads_own_shards = pytest.mark.skipif(
    not within(installed_release(), "<=0.19.8"), reason="the plugin leaves this load to DeepSpeed"
)


def whole_weights(engine):
    import deepspeed

    with deepspeed.zero.GatheredParameters(params := list(engine.module.parameters())):
        return torch.cat([param.detach().flatten() for param in params])


def load_module_alone(saved, loaded, keep=lambda name, rank: True):
    """Each rank reads a folder of its own, with the files that `keep` accepts.

    Returns whether its weights are the saved ones, and its warnings.
    """
    ds_gradfix.apply()
    folder, rank = scratch_folder(), torch.distributed.get_rank()
    (first := train(saved).engine).save_checkpoint(str(folder), "last")
    torch.distributed.barrier()
    left_out = [path.name for path in (folder / "last").iterdir() if not keep(path.name, rank)]
    shutil.copytree(folder / "last", folder / str(rank) / "last", ignore=lambda *_: left_out)
    engine = build(loaded).engine
    with captured_messages() as warnings:
        engine.load_checkpoint(str(folder / str(rank)), "last", load_module_only=True)
    wanted = whole_weights(first)
    return torch.equal(whole_weights(engine).to(wanted.dtype), wanted), warnings


@reads_own_shards
@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ({"tensor_parallel": 2}, {"tensor_parallel": 2, "groups": 2}),
        ({"frozen": ("stem",)}, {}),
        ({"precision": "bf16"}, {"zero": {"sub_group_size": 10}}),
    ],
    ids=["split and regrouped", "thawed", "other precision"],
)
def test_zero3_weights_load_into_another_layout(saved, loaded):
    results = run_ranks(load_module_alone, *(Case(stage=3, steps=1, **each) for each in (saved, loaded)))
    assert results == [(True, [])] * 2


@reads_own_shards
def test_zero3_weights_load_where_a_host_has_only_its_own_shard():
    case = Case(stage=3, precision="bf16", steps=1)
    results = run_ranks(
        load_module_alone, case, case, lambda name, rank: f"pp_rank_{1 - rank}_" not in name or "model" in name
    )
    assert results == [(True, [])] * 2


@reads_own_shards
def test_a_rank_without_its_zero3_shard_says_so():
    case = Case(stage=3, steps=1)
    with pytest.raises(RanksFailed) as failure:
        run_ranks(load_module_alone, case, case, lambda name, rank: rank == 0 or "optim" not in name)
    errors = failure.value.errors
    assert "No weight was loaded" in errors[1] and "No weight was loaded" not in errors.get(0, "")


@pytest.mark.parametrize(("how", "split"), [*((how, 0) for how in ARGUMENTS), (MODULE_ONLY, 2)], ids=str)
def test_no_patch_adds_a_collective_to_a_zero3_load(how, split):
    case = Case(stage=3, steps=1, tensor_parallel=split)

    def collectives(plugin):
        from torch.utils._python_dispatch import TorchDispatchMode

        seen = []

        class Recorder(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                if operator.namespace == "c10d":
                    seen.append(str(operator))
                return operator(*args, **kwargs or {})

        switch_plugin(plugin)
        train(case).engine.save_checkpoint(str(scratch_folder()))
        engine = build(case).engine
        with Recorder():
            engine.load_checkpoint(str(scratch_folder()), **how)
        return seen

    stock, patched = (Counter(on_ranks(collectives, plugin)) for plugin in (None, {"audit_every": 0}))
    assert not patched - stock


@pytest.mark.long
@pytest.mark.parametrize("family", ["unfused", "zero2", "zero3-offload"])
@pytest.mark.parametrize("how", ARGUMENTS, ids=str)
def test_a_load_that_finds_nothing_changes_no_bit(family, how):
    def work():
        ds_gradfix.apply()
        weights = []
        for loads in (False, True):
            trainee = train(replace(FAMILIES[family], optimizer="adam", clip=1.0, steps=1, ranks=2))
            if loads:
                assert trainee.engine.load_checkpoint(str(scratch_folder()), **how) == (None, None)
            trainee.step(1)
            weights.append(torch.cat([master.detach().flatten() for master in trainee.adapter.masters()]))
        return torch.equal(*weights)

    assert on_ranks(work)


@pytest.mark.parametrize("family", ["fused", "zero2"])
@pytest.mark.parametrize(("configured", "expected"), [(1.0, 0.01), (0.5, 0.5)], ids=["same config", "other config"])
def test_a_clip_limit_that_the_script_has_lowered_comes_back_unless_the_config_has_changed(
    family, configured, expected
):
    def work():
        first = train(case := replace(FAMILIES[family], clip=1.0, steps=1)).engine
        first.optimizer.clip_grad = first._config.gradient_clipping = first.config["gradient_clipping"] = 0.01
        first.save_checkpoint(str(scratch_folder()))
        (engine := build(replace(case, clip=configured)).engine).load_checkpoint(str(scratch_folder()))
        assert engine.optimizer.clip_grad == expected

    assert all_warnings(work) == []


def test_a_config_that_spells_out_the_default_clip_limit_is_the_same_config():
    def built(**more):
        import deepspeed

        config, model = Case(stage=2).deepspeed_config(), torch.nn.Linear(2, 2)
        del config["gradient_clipping"]
        return deepspeed.initialize(
            model=model, optimizer=torch.optim.SGD(model.parameters(), 1), config=config | more
        )[0]

    def work():
        (first := built()).optimizer.clip_grad = 0.01
        first.save_checkpoint(str(scratch_folder()))
        (engine := built(gradient_clipping=first.gradient_clipping())).load_checkpoint(str(scratch_folder()))
        assert engine.optimizer.clip_grad == 0.01

    assert all_warnings(work, ranks=1) == []


def test_the_clip_limit_of_a_mixture_of_experts_follows_the_config():
    def work():
        train(case := Case(stage=1, experts=2, clip=1.0, steps=1)).engine.save_checkpoint(str(scratch_folder()))
        (engine := build(replace(case, clip=0.5)).engine).load_checkpoint(str(scratch_folder()))
        assert engine.optimizer.clip_grad == 0.5

    assert all_warnings(work) == []


def test_the_clip_limit_follows_the_config_although_the_script_saves_the_client_state_that_it_has_loaded():
    def work():
        for limit in (1.0, 0.01, 1.0):
            engine = build(Case(stage=2, clip=limit)).engine
            entries = engine.load_checkpoint(str(scratch_folder()))[1] or {}
            assert engine.optimizer.clip_grad == limit
            # Newer releases refuse some of the other keys.
            handed_on = {key: entries[key] for key in entries.keys() & {"ds_config"}}
            engine.save_checkpoint(str(scratch_folder()), client_state=handed_on)

    assert all_warnings(work, ranks=1) == []


@pytest.mark.parametrize(("saver", "configured"), [({}, 1.0), ({}, 0.5), (None, 0.5)])
def test_the_clip_limit_of_a_config_that_is_given_by_its_path(saver, configured):
    def built(limit):
        import deepspeed

        path, model = scratch_folder() / "config.json", torch.nn.Linear(2, 2)
        path.write_text(json.dumps(Case(stage=2, clip=limit).deepspeed_config()))
        return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 1), config=str(path))[0]

    def work():
        switch_plugin(saver)
        (first := built(1.0)).optimizer.clip_grad = 0.01
        first.save_checkpoint(str(scratch_folder()), client_state={"epoch": 3})
        switch_plugin({})
        _, entries = (engine := built(configured)).load_checkpoint(str(scratch_folder()))
        is_recorded = saver is not None or isinstance(entries["ds_config"], dict)  # Newer releases save its content.
        assert engine.optimizer.clip_grad == (0.5 if configured == 0.5 and is_recorded else 0.01)
        assert entries["epoch"] == 3 and not any("gradfix" in key for key in entries)

    assert all_warnings(work, ranks=1) == []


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
        ds_gradfix.apply(observe=False, disable=["stock-checkpoint"])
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
