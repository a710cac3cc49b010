"""With managed_gradient_accumulation off, a script runs its backwards and then steps once."""

import pytest
import torch
from helpers import on_ranks
from script_loops import start, update_of

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.versions import within

pytestmark = pytest.mark.skipif(within(installed_release(), "<0.19.4"), reason="DeepSpeed has no such mode yet")


def train(stage, before_backward=lambda engine: None, before_step=lambda engine: None):
    with captured_messages() as warnings:
        engine, _ = start(Case(stage, accumulation=2, config={"managed_gradient_accumulation": False}))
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
