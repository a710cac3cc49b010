"""A parameter without a gradient is not stepped, and each has its own step count. Plain PyTorch is the reference."""

import json
import math
from collections import Counter
from dataclasses import replace

import pytest
from helpers import on_ranks
from inner_optimizers import fused_adam_over_a_python_kernel, torch_optimizer

import ds_gradfix
from ds_gradfix.patches import _missed_steps, unused_params
from ds_gradfix.runtime.state import adapter_of
from ds_gradfix.utils import poll
from ds_gradfix.utils.rendezvous import default_store
from ds_gradfix.utils.shadow import shadowed
from ds_gradfix.verify.harness.plugin import captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import from_all_ranks, scratch_folder
from ds_gradfix.verify.replay import muon, probe, trial
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import FAMILIES
from ds_gradfix.versions import within

SIZES = (301, 7, 600, 33)
ADAMW = torch_optimizer("AdamW", weight_decay=0.1)
EVERYWHERE, NOWHERE = "11 11", "-- --"
# A step gives each layer but the first a gradient for each rank's two micro-batches. "-" is none, and "n" is a NaN.
ALIKE = [
    (EVERYWHERE, NOWHERE, EVERYWHERE),
    (EVERYWHERE, NOWHERE, NOWHERE),
    ("1- 1-", NOWHERE, "0- 0-"),
    ("n1 11", NOWHERE, NOWHERE),
    (NOWHERE, "-1 -1", "-0 -0"),
    (EVERYWHERE, EVERYWHERE, EVERYWHERE),
]
APART = [
    (EVERYWHERE, EVERYWHERE, EVERYWHERE),
    ("0- --", NOWHERE, "-- -1"),
    (EVERYWHERE, "11 --", "11 --"),
    (NOWHERE, "-- 0-", NOWHERE),
    *ALIKE[2:],
]


def make_model():
    """The forward takes a gradient for each layer, and skips the layer for None."""
    import torch

    model = probe.make_model(*((size,) for size in SIZES), value=0.5)
    read = model.forward

    def forward(gradients=None):
        if gradients is None:
            return read()
        return sum(layer(torch.tensor(it)) for layer, it in zip(model.layers, gradients) if it is not None)

    model.forward = forward
    return model


def gradients_of(step, rank, micro):
    marks = ["1", *(each.split()[rank][micro] for each in step)]
    return [{"-": None, "0": 0.0, "1": 0.25, "n": math.nan}[mark] for mark in marks]


def in_pytorch(steps, make_optimizer):
    optimizer = make_optimizer(list((model := make_model()).parameters()))
    for step in steps:
        loss = sum(model(gradients_of(step, rank, micro)) for rank in range(2) for micro in range(2)) / 4
        if loss.isfinite():
            loss.backward(), optimizer.step(), optimizer.zero_grad()
    return model().detach()


def build(case, make_optimizer=ADAMW, adjust=lambda model: None):
    adjust(model := make_model())
    return probe.build(replace(case, accumulation=2), model, make_optimizer(list(model.parameters())))


def train(engine, steps):
    for step in steps:
        probe.train(engine, *(gradients_of(step, probe.rank(), micro) for micro in range(2)))
    return engine


def error_of(engine, steps, make_optimizer=ADAMW):
    """Compares the master weights, since the model's own may be rounded."""
    wanted = dict(zip(engine.module.parameters(), in_pytorch(steps, make_optimizer).split(SIZES)))
    pieces = adapter_of(engine).master_slices
    errors = ((it.of(it.master) - wanted[it.param].narrow(0, it.param_start, it.length)).abs().max() for it in pieces)
    return max(from_all_ranks(max(map(float, errors))))


def wrong_among(runs):
    """Every step is audited, and a finding raises."""
    ds_gradfix.apply(audit_every=1, strict=True)
    return {name: error for name, run in runs.items() if not (error := run()) < 1e-6}


def run_of(case, steps, make_optimizer=ADAMW, reference=None, **options):
    return lambda: error_of(train(build(case, make_optimizer, **options), steps), steps, reference or make_optimizer)


@pytest.mark.long
@pytest.mark.any_release
def test_every_family_steps_what_any_rank_has_used_and_nothing_else():
    cases = {name: case for name, case in FAMILIES.items() if not (case.pipeline or case.fused)}
    cases["overlapped"] = Case(stage=1, zero={"overlap_comm": True})
    runs = {name: run_of(case, ALIKE if case.stage == 3 else APART) for name, case in cases.items()}
    runs["open plan"] = run_of(Case(stage=2), ALIKE + APART)
    assert on_ranks(wrong_among, runs, seconds=120) == {}


@pytest.mark.any_release
def test_deepspeeds_own_adams_count_each_parameters_steps():
    def with_cpu_adam(case):
        with probe.cpu_adam() as kind:
            return run_of(case, ALIKE, lambda params: kind(params, lr=0.01, weight_decay=0.1), ADAMW)()

    cases = {"plain": Case(), "fp16": FAMILIES["fused"], "zero2": Case(stage=2), "zero3": Case(stage=3)}
    fused = fused_adam_over_a_python_kernel, torch_optimizer("Adam")
    runs = {name: run_of(case, ALIKE, *fused) for name, case in cases.items()}
    runs.update({stage: lambda stage=stage: with_cpu_adam(Case(stage=stage, offload=True)) for stage in (2, 3)})
    assert on_ranks(wrong_among, runs, seconds=120) == {}


def test_torchs_other_optimizers_count_each_parameters_steps():
    options = {"Adam": {"amsgrad": True, "fused": True}, "Adagrad": {"lr_decay": 0.5}, "SGD": {"momentum": 0.9}}
    names = ("Adam", "Adamax", "NAdam", "RAdam", "Adagrad", "SGD")
    makers = {name: torch_optimizer(name, weight_decay=0.1, **options.get(name, {})) for name in names}
    assert on_ranks(wrong_among, {name: run_of(Case(stage=2), ALIKE, it) for name, it in makers.items()}) == {}


@pytest.mark.any_release
def test_what_a_leaf_module_skips_on_all_ranks_stands_still(release):
    if within(release, "<0.13.2"):
        pytest.skip("This release has no leaf modules.")

    def run():
        import torch
        from deepspeed.utils import set_z3_leaf_modules

        class Leaf(torch.nn.ModuleList):
            def forward(self, x, gradients):
                return x * sum(layer(torch.tensor(it)) for layer, it in zip(self, gradients) if it is not None)

        def into_leaf(model):
            model.layers = Leaf(model.layers)
            model.forward = lambda gradients: model.layers(torch.ones((), requires_grad=True), gradients)
            set_z3_leaf_modules(model, [Leaf])

        return run_of(Case(stage=3), APART, adjust=into_leaf)()

    assert on_ranks(wrong_among, {"leaf": run}) == {}


def test_an_expert_that_runs_only_to_keep_the_ranks_together_stands_still():
    def run():
        import torch

        class Expert(torch.nn.Module):
            def __init__(self, layer):
                super().__init__()
                self.layer = layer

            def forward(self, tokens):
                return self.layer(tokens.sum()).view(1)[: len(tokens)]

        class Block(torch.nn.Module):
            __module__ = "transformers.models.stand_in"

            def forward(self, tokens, gradients):
                return sum(each(tokens * it).sum() for each, it in zip(self.experts, gradients) if it is not None)

        def into_block(model):
            model.block = Block()
            model.block.experts = torch.nn.ModuleList(map(Expert, model._modules.pop("layers")))
            model.forward = lambda gradients: model.block(torch.ones(1, 1), gradients)

        return run_of(Case(stage=3), APART, adjust=into_block)()

    assert on_ranks(wrong_among, {"experts": run}) == {}


@pytest.mark.any_release
def test_a_gradient_that_the_script_writes_counts_and_so_does_each_of_several_reductions(release):
    def written(case):
        from deepspeed import utils

        engine = train(build(case), ALIKE[-1:])
        weight = engine.module.layers[2].weight
        for micro in range(2):
            engine.backward(engine(gradients_of(ALIKE[0], probe.rank(), micro)))
            if micro and case.stage:
                utils.safe_set_local_grad(weight, weight.ds_tensor.new_full((300,), 0.25))
            elif micro:
                weight.grad.data.fill_(0.25)
            engine.step()
        return error_of(engine, ALIKE[-1:] * 2)

    def reduced_twice():
        engine = build(Case(boundaries="repeated"))
        for step in APART:
            for micro in range(2):
                engine.backward(engine(gradients_of(step, probe.rank(), micro)) / 2)
            engine.step()
        return error_of(engine, APART)

    runs = {"plain": lambda: written(Case()), "twice": reduced_twice}
    if within(release, ">=0.15.3"):
        runs["zero3"] = lambda: written(Case(stage=3))
    assert on_ranks(wrong_among, runs) == {}


@pytest.mark.any_release
def test_the_counts_survive_a_resume_and_stock_needs_none_of_them():
    def resumed(case, plugin, tag="plugin", **options):
        switch_plugin(plugin)
        (engine := build(case)).load_checkpoint(str(scratch_folder()), tag, **options)
        return probe.read(train(engine, ALIKE[4:])).tolist()

    def work():
        # Older releases crash on stock if they have prefetched a layer that is skipped.
        for case in (Case(stage=2), Case(stage=3, zero={"stage3_prefetch_bucket_size": 0})):
            file = scratch_folder() / "plugin" / _missed_steps.FILE
            for plugin, tag in ((None, "stock"), ({}, "plugin")):
                switch_plugin(plugin)
                (engine := train(build(case), ALIKE[:4])).save_checkpoint(str(scratch_folder()), tag)
            missed = {"layers.2.weight": 3, "layers.3.weight": 1}
            assert json.loads(file.read_text()) == {"version": 1, "step": 4, "missed": missed}
            unbroken = probe.read(train(engine, ALIKE[4:])).tolist()
            assert resumed(case, {}) == unbroken != resumed(case, None)
            assert resumed(case, {}, "stock") != unbroken

            # A load of the weights alone leaves the counts, as it leaves the rest of the optimizer's state.
            (engine := train(build(case), ALIKE[:2])).load_checkpoint(str(scratch_folder()), load_module_only=True)
            assert sorted(adapter_of(engine).usage.missed.values()) == [1, 2]
            engine.load_checkpoint(str(scratch_folder()), "stock")
            assert not adapter_of(engine).usage.missed

        for text, warning in (('{"version": 1, "step": 3, "missed": {"layers.2.weight": 3}}', False), ("[-1]", True)):
            from_all_ranks(None), probe.rank() or file.write_text(text), from_all_ranks(None)
            with captured_messages() as warnings:
                engine.load_checkpoint(str(scratch_folder()), "plugin")
            assert not adapter_of(engine).usage.missed
            assert probe.rank() or any("is damaged" in each for each in warnings) == warning
        engine.save_checkpoint(str(scratch_folder()), "plugin")
        return file.exists()

    assert on_ranks(work, seconds=120) is False


@pytest.mark.any_release
def test_the_counts_serve_another_number_of_ranks(release):
    if within(release, "<0.14.1"):
        pytest.skip("This release's converter loses the optimizer's state.")
    case = Case(stage=2, optimizer="adam", unused="step", resume_at=2, load="universal", saved_ranks=3)
    assert trial.run_trial(case, {}).problems == []


def test_muon_is_held_still_without_zero_and_not_accused_with_it():
    def work():
        import torch

        torch._dynamo.config.disable = True  # Compiling Muon takes longer than the test.
        ds_gradfix.apply(audit_every=1, strict=True)
        moved = []
        for stage in (0, 2):
            engine = probe.build(Case(stage=stage, config=muon.CONFIG), probe.make_model((6, 4), (6, 4), (5,)))
            probe.train(engine, [1.0] * 3)
            before = probe.read(engine)
            probe.train(engine, [1.0])
            moved.append([bool(each.any()) for each in (probe.read(engine) - before).split([24, 24, 5])])
        return moved[0], moved[1][::2]

    assert on_ranks(work) == ([True, False, False], [True, False])


def test_only_a_step_in_which_every_rank_lacks_a_gradient_has_a_collective():
    def work():
        from ds_gradfix.compat import parallel

        ds_gradfix.apply(audit_every=0)
        engine, found = train(build(Case(stage=2)), APART[:1] * 4), []
        for step in (APART[0], (EVERYWHERE, "00 --", EVERYWHERE), ALIKE[0], APART[0]):
            calls = Counter()

            def counted(function, calls=calls):
                return lambda *arguments: calls.update([function.__name__]) or function(*arguments)

            with (
                shadowed(parallel, max_over_replicas=counted(parallel.max_over_replicas)),
                shadowed(unused_params, any_nonzero=counted(unused_params.any_nonzero)),
            ):
                train(engine, [step])
            found.append((calls["max_over_replicas"], bool(calls["any_nonzero"])))
        return from_all_ranks(found)[1]

    assert on_ranks(work) == [(0, False), (0, True), (1, True), (0, False)]


def test_the_ranks_agree_on_a_poll_and_leave_few_keys():
    def work():
        each, rank, outcomes = poll.Poll("test", [0, 1]), probe.rank(), []
        before = max(from_all_ranks(default_store().num_keys()))
        for votes in [(True, True), (True, False), (False, True), (False, False)] * 5:
            each.vote(votes[rank]), from_all_ranks(None)
            outcomes.append(from_all_ranks(each.is_unanimous()))
        assert default_store().num_keys() <= before + 5  # Each rank leaves those of one poll, and one counts the jobs.
        for turn in range(2):  # The first rank asks before the second has voted.
            if turn == rank:
                early = each.vote(True) or each.is_unanimous()
            from_all_ranks(None)
        return outcomes, from_all_ranks(early)

    assert on_ranks(work) == ([[True] * 2, *[[False] * 2] * 3] * 5, [False] * 2)


def test_the_audit_finds_by_itself_what_the_patches_get_wrong():
    def findings(steps, sabotage=None, **settings):
        switch_plugin({"audit_every": 1, **settings})
        engine, found = build(Case(stage=2)), []
        for step in steps:
            with shadowed(unused_params, **sabotage or {}):
                train(engine, [step])
            found += [
                (it.text.split(": ")[1][:22], it.parameters, it.patches)
                for it in ds_gradfix.last_audit(engine).findings
            ]
            if sabotage == {}:
                adapter_of(engine).usage.missed.clear()
        return found

    def work():
        takes_zeros_for_none = {"_missing_under_zero": lambda notes, adapter: adapter.parameters()}
        return (
            findings(ALIKE[:1], disable=["unused-params"]),
            findings([ALIKE[-1], (EVERYWHERE, "00 00", EVERYWHERE)], takes_zeros_for_none),
            findings([ALIKE[0], ALIKE[-1]], {}),
        )

    wrong_update = [("the update differs fro", ("layers.2.weight",), ())]
    moved = [("parameters that no ran", ("layers.2.weight",), ("unused-params",))]
    assert on_ranks(work) == (moved, wrong_update, wrong_update)
