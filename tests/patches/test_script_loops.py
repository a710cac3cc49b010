"""What a script does between the engine's calls: zero_grad(), its own clipping, and a bare backward."""

import copy
import math
import re
from dataclasses import replace

import pytest
import torch
from helpers import on_ranks
from torch.nn.utils import clip_grad_norm_  # As in many scripts, the name is bound before the plugin is on.

import ds_gradfix
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import from_all_ranks, run_ranks, scratch_folder
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import FAMILIES
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

CASES = {name: replace(case, ranks=2) for name, case in FAMILIES.items() if name not in ("pipeline", "fused")}
CASES["zero1-wide"] = Case(1, "fp16", accumulation_dtype="fp32")
CASES["zero2-wide-offload"] = Case(2, "bf16", accumulation_dtype="fp32", offload=True)


def start(case, plugin=AUDITED):
    """Returns the engine, and the objects on which a script can call zero_grad()."""
    switch_plugin(plugin)
    model = probe.make_model((4,), (4,))
    engine = probe.build(case, model, optimizer := torch.optim.SGD(model.parameters(), 1))
    around = torch.nn.Sequential(model)  # Fabric and torch.compile give the script such a module.
    return engine, [engine, model, optimizer, around, *[engine.optimizer] * hasattr(engine.optimizer, "zero_grad")]


def update_of(engine):
    return (-probe.read(engine))[::4].tolist()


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
def test_zero_grad_between_boundaries_that_the_script_sets_acts_as_on_stock(stage):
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

    assert on_ranks(work) == ([9.0, 0.0], [])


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


def clipped(case, clip, plugin=AUDITED):
    """Each of two steps has a gradient of norm 10. Returns the size of the mean update, and the warnings."""
    with captured_messages() as warnings:
        engine, _ = start(case, plugin)
        for _ in range(2 * case.accumulation):
            engine.backward(engine([3.0, 4.0]))
            clip(engine)
            engine.step()
    return float(probe.read(engine).norm()) / 2, from_all_ranks(warnings)[0]


def to(limit, **options):
    return lambda engine: clip_grad_norm_(engine.parameters(), limit, **options)


def test_the_lowest_limit_that_the_user_has_named_holds(release):
    def work():
        for name, case in CASES.items():
            if case.stage and not (name == "bf16-optimizer" and within(release, ">=0.17.6,<0.18.5")):
                assert clipped(replace(case, accumulation=2), to(0.5)) == (pytest.approx(0.5, rel=0.02), []), name
        assert clipped(Case(2, clip=2.0), to(0.5)) == (pytest.approx(0.5), [])
        assert clipped(Case(2, clip=0.5), to(2.0)) == (pytest.approx(0.5), [])
        only_once = lambda engine: engine.global_steps or to(2.0)(engine)  # noqa: E731
        assert clipped(Case(3), only_once) == (pytest.approx(6), [])
        too_early = lambda engine: engine.is_gradient_accumulation_boundary() or to(0.5)(engine)  # noqa: E731
        assert clipped(Case(2, accumulation=2), too_early) == (10, [])
        for case, limit in ((Case(2, clip=0.3), 0.3), (Case(1, accumulation=2), math.inf), (Case(), 0.3), (Case(2), 0)):
            assert clipped(case, to(limit)) == clipped(case, to(limit), None)

    on_ranks(work, seconds=120)


def test_what_the_script_adds_after_a_loose_clip_is_not_clipped():
    def add_noise(engine):
        from deepspeed import utils

        to(11.0)(engine)
        for param in engine.parameters():
            utils.safe_set_full_grad(param, 2 * utils.safe_get_full_grad(param))

    def work():
        from deepspeed import utils

        stages = (2, 3) if hasattr(utils, "safe_set_full_grad") else ()
        return [clipped(Case(stage), add_noise)[0] == clipped(Case(stage), add_noise, None)[0] for stage in stages]

    assert all(on_ranks(work))


def test_clipping_that_deepspeed_cannot_do_stops_only_where_it_would_act():
    def one_layer(engine):
        clip_grad_norm_(engine.module.layers[0].weight, 0.5)

    def work():
        for clip in (one_layer, to(0.5, norm_type=math.inf)):
            with pytest.raises(ds_gradfix.GradfixError, match="disable=ignored-clipping"):
                clipped(Case(2), clip)
        size, (warning,) = clipped(Case(2), one_layer, {"observe": True})
        assert size == 10 and "the plugin would stop this run" in warning
        # Clipped to 1, the layers' gradients have the norms 0.6 and 0.8, and the largest element is 0.4.
        for case in (Case(2, "fp16", clip=1.0), Case(3, clip=1.0, offload=True), Case(3, clip=1.0, accumulation=2)):
            for clip, size in ((one_layer, 0.6), (to(0.3, norm_type=math.inf), 0.4), (to(2.0, norm_type=1), 2.8)):
                with pytest.raises(ds_gradfix.GradfixError, match="disable=ignored-clipping") as stop:
                    clipped(case, clip)
                assert float(re.search(r"would apply (\S+)\. ", str(stop.value))[1]) == pytest.approx(size, rel=0.01)
        for clip in (to(0.5, norm_type=math.inf), lambda engine: engine.global_rank and one_layer(engine)):
            assert clipped(Case(2, clip=1.0), clip) == (pytest.approx(1), [])
        assert clipped(Case(2, clip=0.8), one_layer) == (pytest.approx(0.8), [])
        assert clipped(Case(2), lambda engine: (one_layer(engine), to(0.5)(engine))) == (pytest.approx(0.5), [])
        loose = lambda engine: clip_grad_norm_(engine.module.layers[0].weight, 11.0)  # noqa: E731
        for clip in (loose, to(1e9, norm_type=math.inf), to(1e9, norm_type=1)):
            assert clipped(Case(2), clip) == (10, [])
        in_mid_step = lambda it: it.is_gradient_accumulation_boundary() or to(1e9, norm_type=math.inf)(it)  # noqa: E731
        assert clipped(Case(2, accumulation=2), in_mid_step) == (10, [])
        assert clipped(Case(), one_layer) == clipped(Case(), one_layer, None)
        (other := torch.nn.Parameter(torch.zeros(1))).grad = torch.ones(1)
        assert clipped(Case(2), lambda engine: clip_grad_norm_(iter([other]), 0.25)) == (10, [])
        assert float(other.grad) == pytest.approx(0.25, rel=1e-4)

    on_ranks(work)


def test_the_configs_limit_holds_at_any_loss_scale():
    def work():
        for scale in (1, 2, 128):
            case = Case(precision="fp16", clip=0.5, config={"fp16": {"enabled": True, "loss_scale": scale}})
            assert clipped(case, lambda engine: None) == (pytest.approx(0.5, rel=2e-3), [])

    on_ranks(work)


def test_the_audit_sees_each_fault_once_its_patch_is_off():
    def work():
        _, (unclipped,) = clipped(Case(2), to(0.5), {"disable": ["script-clipping"]})
        assert "was given 0.5, but a gradient of norm 10 was applied" in unclipped and "script-clipping" in unclipped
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


def test_a_bare_backward_is_not_stopped_while_it_is_right(release):
    def work():
        with captured_messages() as warnings:
            engine, (_, model, *_) = start(Case())
            model([2.0 * probe.rank(), 0.0]).backward()
            for param in model.parameters():
                torch.distributed.all_reduce(param.grad.div_(2))
            engine.step()
            assert update_of(engine) == [1.0, 0.0]
            if within(release, ">=0.18.3"):
                engine, _ = start(Case(2, accumulation=2))
                for _ in range(2):
                    (3 * engine([1.0, 0.0])).backward(), engine.step()
                assert update_of(engine) == [3.0, 0.0]
                for _ in range(2):
                    (3 * engine([1.0, 0.0])).backward(), engine.step()
                with pytest.raises(ds_gradfix.GradfixError, match="disable=bare-division"):
                    for _ in range(2):
                        (engine([1.0, 0.0]) + engine.module.layers[1].weight.sum()).backward(), engine.step()
                assert update_of(engine) == [6.0, 0.0]
        return warnings

    assert run_ranks(work) == [[], []]


def test_a_bare_backward_through_two_outputs_is_stopped(release):
    class LossAndLogits(torch.nn.Linear):
        def forward(self, inputs):
            return {"logits": (logits := super().forward(inputs)), "loss": logits.sum()}

    def work(plugin):
        switch_plugin(plugin)
        engine = probe.build(Case(2, accumulation=2), model := LossAndLogits(1, 2))
        before = model.bias.detach().clone()
        for _ in range(2):
            engine(torch.ones(1))["loss"].backward(), engine.step()
        return (before - model.bias).tolist()

    def both():
        assert work(None) == pytest.approx([0.5, 0.5])  # PyTorch gives 1.
        with pytest.raises(ds_gradfix.GradfixError, match="disable=bare-division"):
            work({})

    if within(release, "<0.18.3"):
        pytest.skip("ZeRO has no bare backward yet")
    on_ranks(both)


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


def test_other_ways_to_name_all_parameters():
    def by_groups(engine):
        clip_grad_norm_([param for group in engine.optimizer.param_groups for param in group["params"]], 0.5)

    def by_gradient(engine):
        clip_grad_norm_([param for param in engine.parameters() if param.grad is not None], 0.5)

    def work():
        assert clipped(Case(2), by_gradient) == (pytest.approx(0.5), [])  # It needs the only engine of its process.
        for case in (Case(1), Case(2, offload=True)):
            assert clipped(case, by_groups) == (pytest.approx(0.5), []), case

    on_ranks(work, seconds=120)
    assert on_ranks(lambda: clipped(Case(3), by_groups)) == (pytest.approx(0.5), [])  # Its groups are empty.
    assert on_ranks(lambda: clipped(Case(2), lambda engine: clip_grad_norm_([], 0.5))) == (10, [])
