"""A loss.backward() that bypasses the engine is right, or stops the run."""

import pytest
import torch
from helpers import on_ranks
from script_loops import start, update_of

import ds_gradfix
from ds_gradfix.verify.harness.plugin import captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release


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
