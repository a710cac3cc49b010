"""With managed_gradient_accumulation off, a script runs its backwards and then steps once."""

import pytest
import torch
from helpers import on_ranks
from script_loops import start, update_of

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.versions import within

pytestmark = pytest.mark.skipif(within(installed_release(), "<0.19.5"), reason="that mode is not complete yet")
UNMANAGED = {"managed_gradient_accumulation": False}


def train(stage, before_backward=lambda engine: None, before_step=lambda engine: None):
    with captured_messages() as warnings:
        engine, _ = start(Case(stage, accumulation=2, config=UNMANAGED))
        for _ in range(2):
            for gradient in (2.0, 4.0):
                before_backward(engine), engine.backward(engine([gradient, 4.0]))
            before_step(engine), engine.step()
    assert warnings == []
    return engine


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_grad_before_each_backward_keeps_the_micro_batches_as_on_stock(stage):
    def work():
        for clear in (lambda it: it.zero_grad(), lambda it: it.module.layers[1].zero_grad()):
            assert update_of(train(stage, before_backward=clear)) == [6.0, 8.0]

    on_ranks(work)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_scripts_clipping_holds_or_stops_the_run(stage):
    def work():
        engine = train(stage, before_step=lambda it: torch.nn.utils.clip_grad_norm_(it.parameters(), 0.5))
        assert float(probe.read(engine).norm()) == pytest.approx(1)
        with pytest.raises(ds_gradfix.GradfixError, match="disable=ignored-clipping"):
            train(max(stage, 2), before_step=lambda it: torch.nn.utils.clip_grad_value_(it.parameters(), 0.5))

    on_ranks(work)


@pytest.mark.parametrize("offload", [False, True])
def test_a_parameter_that_zero3_has_used_before_stands_still(offload):
    def work():
        switch_plugin(AUDITED)
        model, case = probe.make_model((4,), (4,)), Case(3, offload=offload, config=UNMANAGED)
        with captured_messages() as warnings:
            engine = probe.build(case, model, torch.optim.SGD(model.parameters(), 1, momentum=0.5))
            for gradients in ([1.0, 1.0], [1.0]):
                probe.train(engine, gradients)
        return update_of(engine), warnings

    assert on_ranks(work) == ([2.5, 1.0], [])


def test_a_limit_holds_for_gradients_that_are_set_after_the_clip():
    def clip_and_set(engine):
        from deepspeed import utils

        torch.nn.utils.clip_grad_norm_(engine.parameters(), 0.5)
        for param in engine.parameters():
            utils.safe_set_local_grad(param, utils.safe_get_local_grad(param))

    assert on_ranks(lambda: float(probe.read(train(3, before_step=clip_and_set)).norm())) == pytest.approx(1)


def test_gradients_that_are_set_edited_in_place_or_set_in_a_hook_of_the_optimizer():
    def work():
        with captured_messages() as warnings:
            engine, (_, model, *_) = start(Case(3, offload=True, config=UNMANAGED))
            from deepspeed import utils

            engine.backward(engine([1.0]))
            utils.safe_set_full_grad(model.layers[1].weight, torch.full((4,), 2.0)), engine.step()
            assert update_of(engine) == [1.0, 2.0]

            engine, _ = start(Case(2, offload=True, config=UNMANAGED))
            weight = next(engine.parameters())
            engine.basic_optimizer.register_step_pre_hook(lambda *_: utils.safe_set_full_grad(weight, torch.ones(4)))
            probe.train(engine, [4.0, 4.0], [4.0, 4.0])
            assert update_of(engine) == [2.0, 8.0]
        assert warnings == []
        halve = lambda engine: [utils.safe_get_local_grad(param).mul_(0.5) for param in engine.parameters()]  # noqa: E731
        assert update_of(train(3, before_step=halve)) == [3.0, 4.0]

    on_ranks(work)
