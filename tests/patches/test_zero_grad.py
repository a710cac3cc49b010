"""What zero_grad() keeps, and what it discards."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from helpers import on_ranks
from script_loops import CASES, start, update_of

import ds_gradfix
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import from_all_ranks, scratch_folder
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release


@pytest.mark.long
def test_zero_grad_keeps_what_is_counted_and_discards_the_rest():
    def work():
        results = {}
        with captured_messages() as warnings:
            for name, case in CASES.items():
                engine, owners = start(replace(case, accumulation=2))
                for owner in owners:
                    engine.backward(engine([math.nan, 8.0]))
                    for gradient in (2.0, 4.0):
                        owner.zero_grad()
                        probe.train(engine, [gradient])
                    assert "gradient" in ds_gradfix.last_audit(engine).passed, name
                    probe.train(engine, [8.0, 8.0])
                    engine.backward(engine([8.0, math.nan]))  # As in PyTorch, this takes the first half with it.
                    owner.zero_grad()
                    probe.train(engine, [2.0])
                results[name] = [each / len(owners) for each in update_of(engine)]
        return results, [text for text in warnings if "the loss is NaN" not in text]

    assert on_ranks(work, seconds=120) == ({name: [4.0, 0.0] for name in CASES}, [])


def test_zero_grad_through_the_optimizer_that_fabric_gives_the_script():
    from lightning.fabric.wrappers import _FabricOptimizer

    def work():
        for stage in (0, 1, 3):
            engine, _ = start(Case(stage, accumulation=2))
            engine.backward(engine([8.0, 8.0]))
            for gradient in (2.0, 4.0):
                _FabricOptimizer(engine.optimizer, strategy=None).zero_grad()
                probe.train(engine, [gradient, 0.0])
            assert update_of(engine) == [3.0, 0.0], stage

    on_ranks(work)


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_grad_between_boundaries_that_the_script_sets_acts_as_on_stock(stage, release):
    def work():
        with captured_messages() as warnings:
            engine, _ = start(Case(stage, accumulation=2))
            for gradient in (2.0, 4.0) * 3:
                engine.zero_grad()
                engine.set_gradient_accumulation_boundary(gradient == 4)
                engine.backward(engine([gradient, 0.0]))
                if gradient == 4:
                    engine.step()
        return update_of(engine), [text for text in warnings if "Audit" in text]

    keeps_only_the_last = stage == 2 and within(release, ">=0.17.6,<=0.18.2")
    assert on_ranks(work) == ([6.0 if keeps_only_the_last else 9.0, 0.0], [])


def test_what_zero_grad_leaves_as_on_stock():
    def work():
        with captured_messages() as warnings:
            engine, (_, model, *_) = start(Case(2, accumulation=2))
            model.temperature = torch.nn.Parameter(torch.ones(1))  # It has an optimizer of its own.
            for gradient in (2.0, 4.0):
                engine.backward(engine([gradient, 0.0]) + model.temperature.sum())
                engine.zero_grad(), engine.step()  # This order trains on stock.
                model.temperature.grad = torch.ones(1)
                model.zero_grad()
                assert model.temperature.grad is None
            assert update_of(engine) == [3.0, 0.0]

            engine, _ = start(Case(3, accumulation=2))
            for gradient in (2.0, 4.0):
                given = torch.tensor(gradient, requires_grad=True)
                torch.autograd.grad(engine([given, 0.0]), given)  # A gradient penalty begins in this way.
                engine.zero_grad(), probe.train(engine, [gradient, 0.0])
            assert update_of(engine) == [3.0, 0.0]

            engine, _ = start(Case(accumulation=2))
            engine.save_checkpoint(str(scratch_folder()))
            torch.distributed.barrier()
            probe.train(engine, [8.0, 0.0])
            engine.load_checkpoint(str(scratch_folder())), engine.zero_grad()
            probe.train(engine, [2.0, 0.0])
            assert update_of(engine) == [1.0, 0.0]
        return [text for text in warnings if "Audit" in text]

    assert on_ranks(work) == []


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_textbook_gan(stage):
    def train(generator, critic, backward, step, ranks):
        for batch in range(3):
            seeds = (torch.Generator().manual_seed(10 * batch + rank) for rank in ranks)
            real, noise = torch.cat([torch.randn(2, 3, 4, generator=seed) for seed in seeds], 1)
            critic.zero_grad()
            judged = critic(torch.stack([real, generator(noise).detach()]))
            backward(critic, (judged[0] - 1).square().mean() + judged[1].square().mean()), step(critic)
            generator.zero_grad()
            backward(generator, (critic(generator(noise)) - 1).square().mean()), step(generator)

    def work():
        torch.manual_seed(0)
        plain = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(2)]
        switch_plugin(AUDITED)
        with captured_messages() as warnings:
            engines = [probe.build(Case(stage), copy.deepcopy(model)) for model in plain]
            train(*engines, lambda engine, loss: engine.backward(loss), lambda engine: engine.step(), [probe.rank()])
        train(*plain, lambda _, loss: loss.backward(), lambda it: torch.optim.SGD(it.parameters(), 1).step(), [0, 1])
        with torch.no_grad():
            return max(float((a(torch.eye(4)) - b(torch.eye(4))).abs().max()) for a, b in zip(engines, plain)), warnings

    error, warnings = on_ranks(work)
    assert error < 1e-5 and warnings == []


def test_what_happens_between_micro_batches_does_not_drop_them():
    def work():
        with captured_messages() as warnings:
            engine, (_, model, optimizer, *_) = start(Case(1, accumulation=2))
            for gradient in (2.0, 4.0):
                optimizer.zero_grad(), probe.train(engine, [gradient, 0.0])
                with torch.no_grad():
                    model.layers[0].weight.clamp_(-100, 100)
            assert update_of(engine) == [3.0, 0.0]

            critic, (_, model, *_) = start(Case(3, accumulation=2))
            generator = probe.build(Case(), torch.nn.Linear(1, 1))
            for gradient in (2.0, 4.0):
                model.requires_grad_(True), critic.zero_grad(), probe.train(critic, [gradient, 0.0])
                model.requires_grad_(False)
                generator.backward(critic([generator(torch.ones(1)).sum(), 0.0])), generator.step()
            assert update_of(critic) == [3.0, 0.0]

            model = probe.make_model((4,), (4,))
            engine = probe.build(Case(2), model, torch.optim.SGD(model.parameters(), 1, momentum=0.5))
            probe.train(engine, [2.0, 2.0])
            engine.backward(engine([1.0, math.nan])), engine.zero_grad()
            probe.train(engine, [2.0])
            assert update_of(engine) == [5.0, 2.0]
        return warnings

    assert on_ranks(work) == []


def test_the_audit_sees_the_fault_once_the_patch_is_off():
    def work():
        for stage, discards in ((0, False), (2, True)):
            with captured_messages() as warnings:
                engine, _ = start(Case(stage, accumulation=2), {"disable": ["zero-grad"]})
                if discards:
                    engine.backward(engine([8.0, 1.0]))
                for gradient in (2.0, 4.0):
                    engine.zero_grad(), probe.train(engine, [gradient, 1.0])
            (finding,) = from_all_ranks(warnings)[0]
            assert "the gradient is off" in finding and "zero-grad" in finding, finding

    on_ranks(work)


def two_backwards(case, first, cleared, plugin=AUDITED, watch=lambda engine: None):
    engine, (_, model, *_) = start(case, plugin)
    watch(engine)
    for _ in range(2 * case.accumulation):
        engine.backward(engine(first))
        for index in cleared:
            model.layers[index].zero_grad()
        probe.train(engine, [1.0, 2.0])
    return update_of(engine)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_grad_on_parts_of_the_model(stage):
    def work():
        with captured_messages() as warnings:
            assert two_backwards(Case(stage), [8.0, 8.0], cleared=(0, 1)) == [2.0, 4.0]
            for first in ([8.0], [8.0, 0.0]):
                assert two_backwards(Case(stage), first, cleared=(1,)) == [18.0, 4.0]
            assert two_backwards(Case(stage, accumulation=2), [8.0], cleared=(1,))[0] == 18
            engine, (_, model, *_) = start(Case(max(stage, 2), accumulation=2))
            for gradient in (2.0, 4.0):
                model.layers[1].zero_grad(), probe.train(engine, [gradient, gradient])
            assert update_of(engine) == [3.0, 3.0]
        return warnings

    assert on_ranks(work) == []


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_discarded_part_stops_every_rank_before_the_step_and_observe_says_so(accumulation, release):
    cases = [Case(2), Case(3), CASES["zero1-wide"], *[Case(1)] * (accumulation == 1)]
    if not within(release, ">=0.17.6,<=0.18.4"):  # These never choose BF16_Optimizer.
        cases.append(CASES["bf16-optimizer"])
    if accumulation > 1 or within(release, ">=0.20"):
        cases.append(Case(2, offload=True))

    def work():
        for case in (replace(each, accumulation=accumulation) for each in cases):
            engines = []
            with pytest.raises(ds_gradfix.GradfixError, match=r"part of the model.* disable=zero-grad"):
                two_backwards(case, [8.0, 8.0], (1,), watch=engines.append)
            assert engines[0].global_steps == 0
        for cleared, count in (((1,), 1), ((0, 1), 0)):
            with captured_messages() as warnings:
                two_backwards(Case(3, accumulation=accumulation), [8.0, 8.0], cleared, {"observe": True})
            said = [text for text in warnings if "part of the model" in text and "would stop" in text]
            assert probe.rank() or len(said) == count
        assert two_backwards(CASES["bf16-optimizer"], [8.0, 8.0], cleared=(0, 1)) == [2.0, 4.0]

    on_ranks(work, seconds=120)


def test_a_discarded_part_is_taken_out_of_the_sums_where_stock_overwrites_it(release):
    def work():
        with captured_messages() as warnings:
            assert two_backwards(Case(2, offload=True), [8.0, 8.0], cleared=(1,)) == [18.0, 4.0]
            assert two_backwards(Case(1, offload=True, accumulation=2), [8.0, 8.0], cleared=(1,)) == [18.0, 2.0]
        return warnings

    if within(release, ">=0.20"):
        pytest.skip("stock adds to the offloaded sum, and the run is stopped")
    assert on_ranks(work) == []


def test_a_part_that_is_cleared_right_before_the_step_trains_as_on_stock():
    def work():
        engine, (_, model, *_) = start(Case(3, accumulation=2))
        for gradient in (2.0, 4.0):
            engine.backward(engine([gradient, gradient])), model.layers[1].zero_grad(), engine.step()
        return update_of(engine)

    assert on_ranks(work) == [3.0, 3.0]


def test_parts_are_discarded_between_boundaries_that_the_script_sets_without_accumulation():
    def work():
        engine, (_, model, *_) = start(Case(2))
        engine.set_gradient_accumulation_boundary(False), engine.backward(engine([8.0, 8.0]))
        for layer in model.layers:
            layer.zero_grad()
        engine.set_gradient_accumulation_boundary(True), probe.train(engine, [1.0, 2.0])
        return update_of(engine)

    assert on_ranks(work) == [1.0, 2.0]
