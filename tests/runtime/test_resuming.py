"""Turning the plugin on in the middle of a training causes no oversized step."""

from dataclasses import replace

import pytest
from helpers import on_ranks, stop_of

import ds_gradfix
from ds_gradfix.runtime.status import installed_libraries, installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.frameworks import trial
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.plugin import captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import scratch_folder
from ds_gradfix.verify.replay import muon, probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios.frameworks import with_own_step
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release
RELEASE = installed_release()
needs_unscaled_loss = pytest.mark.skipif(within(RELEASE, "<0.18.3"), reason="stock scales the loss")


def steps_after_resume(before, after, clip=0.0, loses_file=False, **options):
    """Adam's steps on a steady gradient have the size of the learning rate. Returns them as multiples of it."""

    def built():
        model = probe.make_model((4,))
        adam = torch.optim.Adam(model.parameters(), 2**-9, (0.5, 0.99), eps=1e-12, **options)
        return probe.build(Case(precision="fp16", clip=clip, scale_window=1000), model, adam)

    switch_plugin(before)
    probe.train(engine := built(), *[[0.125]] * 100)
    engine.save_checkpoint(folder := str(scratch_folder() / f"{before} {clip}"))
    for path in scratch_folder().rglob("ds_gradfix.json") if loses_file else ():
        path.unlink()
    switch_plugin(after)
    with captured_messages() as warnings:
        (engine := built()).load_checkpoint(folder)
        start = probe.read(engine)
        probe.train(engine, *[[0.125]] * 10)
    return float((start - probe.read(engine))[0]) / 10 * 2**9, warnings


@needs_unscaled_loss
def test_adams_state_is_fitted_to_the_scaled_loss_only_if_stock_has_made_it():
    def work():
        for before, clip in ((None, 0), (None, 0.05), ({"observe": True}, 0), ({}, 0), ({"audit_every": 0}, 0)):
            assert steps_after_resume(before, {}, clip) == (pytest.approx(1, abs=0.02), []), (before, clip)

        assert steps_after_resume({}, {}, loses_file=True) == (pytest.approx(1, abs=0.02), [])

    on_ranks(work, ranks=1)


@needs_unscaled_loss
def test_a_state_that_holds_weight_decay_has_no_factor_and_its_steps_would_be_too_large():
    def work(settings):
        return steps_after_resume(None, settings, weight_decay=1e-4)

    assert "load_optimizer_states=False" in stop_of(lambda: work({}), "stock-checkpoint")
    size, (warning,) = on_ranks(work, {"disable": ["stock-checkpoint"]})
    assert size > 1.5 and "would be too large" in warning


@pytest.mark.skipif(not within(RELEASE, muon.HAS_MUON), reason="this release has no Muon")
def test_muon_stops_at_stocks_checkpoint_and_not_at_its_own():
    def resumed(before):
        torch._dynamo.config.disable = True
        switch_plugin(before)
        muon.train(case, engine := probe.build(case, probe.make_model(*muon.SHAPES)), range(1))
        engine.save_checkpoint(str(folder := scratch_folder() / str(before)))
        switch_plugin({})
        (engine := probe.build(case, probe.make_model(*muon.SHAPES))).load_checkpoint(str(folder))

    def work():
        resumed({}), resumed({"audit_every": 0})
        with pytest.raises(ds_gradfix.GradfixError, match=r"several times larger.*disable=stock-checkpoint"):
            resumed(None)

    case = Case(stage=2, clip=1.0, config=muon.CONFIG)
    on_ranks(work)


@pytest.mark.any_stack
@pytest.mark.skipif(not installed_libraries().meets("transformers>=4.46.2"), reason="Trainer does not average")
def test_a_training_that_was_divided_twice_goes_on_with_the_state_of_a_right_one():
    def work(after):
        from ds_gradfix.verify.frameworks import loops, workload

        trial.stand_in_for_cpu_adam()
        for plugin, how in ((undivided, "save"), (after, "resume")):
            switch_plugin(plugin)
            engine = loops.train(job, job.deepspeed_config(), workload.language_model(job), **{how: True}).engine
        (state,) = list(engine.basic_optimizer.state.values())[:1]
        return float(state["exp_avg"].norm()), float(state["exp_avg_sq"].sum())

    job = replace(FrameworkJob(subclass=with_own_step, offload=True), resume_at=2)
    prepare_cpu(), trial.import_libraries(job)
    undivided = {"disable": ["double-division"]}
    mean, square = on_ranks(work, undivided)
    assert on_ranks(work, {}) == pytest.approx((job.accumulation * mean, job.accumulation**2 * square), rel=1e-4)


def test_a_repair_that_enlarges_the_gradients_stops_only_where_it_has_acted_on_stocks_state():
    def train(engine, steps, clears, gradient):
        for _ in range(4 * steps):
            if clears:
                engine.zero_grad()
            probe.train(engine, [gradient])

    def resume(before, clears=True, gradient=1.0, kind=torch.optim.Adam):
        def built():
            model = probe.make_model((4,))
            return probe.build(Case(stage=0, accumulation=4), model, kind(model.parameters(), 0.01))

        switch_plugin(before)
        train(engine := built(), 5, clears, 1.0)
        engine.save_checkpoint(folder := str(scratch_folder() / f"{before} {clears} {kind.__name__}"))
        switch_plugin({})
        (engine := built()).load_checkpoint(folder)
        train(engine, 2, clears, gradient)

    def work():
        resume({}, gradient=4.0), resume({"audit_every": 0}, gradient=4.0), resume(None, clears=False, gradient=4.0)
        resume(None, gradient=0.25), resume(None, kind=torch.optim.SGD)
        with pytest.raises(ds_gradfix.GradfixError, match=r"zero-grad, the gradient is 4 times.*=stock-checkpoint"):
            resume(None)

    on_ranks(work)
