"""Under ZeRO-1/2, a backward that bypasses the engine is counted, discarded or refused, and never half of each."""

import paths
import pytest
from helpers import on_ranks
from paths import EVERY_LAYER

from ds_gradfix.errors import GradfixError
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import switch_plugin
from ds_gradfix.verify.harness.ranks import RanksFailed, run_ranks
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release
needs_bare_backward = pytest.mark.skipif(within(installed_release(), "<0.18.3"), reason="stock raises")
needs_old_backward = pytest.mark.skipif(
    not within(installed_release(), ">=0.16.5,<0.18.3"), reason="stock refuses such a backward, or crashes in it"
)
ONE_BUCKET = {"reduce_bucket_size": 1000}


@needs_bare_backward
def test_one_rank_may_make_a_backward_of_its_own_past_the_engine():
    def work(plugin):
        switch_plugin(plugin)
        model = paths.train(Case(2, zero={"reduce_bucket_size": 1000}), lambda batch, rank: EVERY_LAYER[1:]).module
        x = paths.rows(model, 0, 0)
        if torch.distributed.get_rank() == 0:
            model(x, EVERY_LAYER).backward()
            return x.grad.tolist(), model.layers[0].weight.grad.tolist()

    assert on_ranks(work, {}) == on_ranks(work, None)


@pytest.mark.parametrize("clearer", ["engine", "script's optimizer", "accelerate's optimizer"])
def test_a_backward_past_the_engine_that_zero_grad_discards_leaves_no_trace(clearer):
    """A GAN's generator passes through the discriminator in this way."""

    def work():
        switch_plugin({})
        engine = paths.build(case, model := paths.make_model())
        owner = engine if clearer == "engine" else engine.basic_optimizer
        if clearer == "accelerate's optimizer":
            import accelerate

            accelerate.Accelerator(cpu=True)
            owner = accelerate.utils.DeepSpeedOptimizerWrapper(engine.optimizer)
        for batch in range(case.steps):
            owner.zero_grad()
            engine.backward(engine(paths.rows(model, batch, engine.global_rank), EVERY_LAYER)), engine.step()
            model(paths.rows(model, 9, 0), EVERY_LAYER).backward()
        return paths.error_against_pytorch(case, lambda batch, rank: EVERY_LAYER, model)

    case = Case(2, steps=4, zero=ONE_BUCKET)
    assert max(run_ranks(work)) < 1e-5


@needs_old_backward
def test_a_gradient_without_the_loss_scale_is_not_added_to_one_with_it():
    def work():
        switch_plugin({})
        engine = paths.build(Case(2, "fp16"), model := paths.make_model())
        model(paths.rows(model, 9, 0), EVERY_LAYER).backward()
        with pytest.raises(GradfixError, match="it lacks the loss scale"):
            engine.backward(engine(paths.rows(model, 0, 0), EVERY_LAYER))

    run_ranks(work)


@needs_old_backward
def test_gradients_that_would_fill_a_bucket_are_reduced_and_freed_as_on_stock(monkeypatch):
    def work(plugin):
        switch_plugin(plugin)
        engine = paths.build(Case(2), model := paths.make_model())
        for batch in range(2):
            model(paths.rows(model, batch, engine.global_rank), EVERY_LAYER).backward()
            held = sum(param.grad.numel() for param in model.parameters() if param.grad is not None)
            engine.allreduce_gradients(), engine.step()
        weights = paths.weights_of(model).tolist()
        if plugin is not None:
            model(paths.rows(model, 9, 0), EVERY_LAYER).backward()
            with pytest.raises(GradfixError, match="ZeRO-2 has already reduced it"):
                engine.backward(engine(paths.rows(model, 0, 0), EVERY_LAYER))
        return held, weights

    monkeypatch.setattr("ds_gradfix.patches._stray_gradients.MOST_BYTES", 0)
    assert run_ranks(work, {}) == run_ranks(work, None)


def test_a_gradient_that_comes_past_the_engine_after_its_last_backward_is_not_lost_in_silence():
    def work():
        switch_plugin({})
        engine = paths.train(Case(2, steps=1), lambda batch, rank: EVERY_LAYER)
        engine.backward(engine(paths.rows(engine, 0, 0), EVERY_LAYER))
        engine.module.layers[1].weight.abs().sum().backward()
        engine.step()

    with pytest.raises(RanksFailed, match=r"bypassed the engine has given a gradient to layers\.1\.weight,"):
        run_ranks(work)
