"""A skipped step leaves nothing behind, and only what would be applied can get a step skipped."""

import math

import pytest
from helpers import on_ranks

from ds_gradfix.utils import buffers
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case

pytestmark = pytest.mark.any_release


def rows(step, value=1.0):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(10 * step + torch.distributed.get_rank())) * value


def with_statistics():
    class Average(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("assigned", torch.zeros(3))
            self.register_buffer("written", torch.zeros(3))
            self.register_buffer("mask", torch.tensor([0.0, -math.inf]))

        def forward(self, inputs):
            self.assigned = self.assigned + inputs.detach().mean(0)
            self.written.data.add_(inputs.detach().mean(0))
            return inputs

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), Average(), torch.nn.Linear(3, 1))


def train_statistics(stage, plugin, steps, bad_input=None, bad_gradient=None):
    switch_plugin(plugin)
    engine = probe.build(Case(stage), model := with_statistics())
    for step in steps:
        loss = engine(rows(step, math.nan if step == bad_input else 1)).square().mean()
        engine.backward(loss * (math.nan if step == bad_gradient else 1))
        engine.step()
    return {name: each.tolist() for name, each in model.named_buffers()}


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_buffers_are_those_of_a_run_without_the_bad_batch(stage):
    stock, patched = (on_ranks(train_statistics, stage, plugin, range(4), 2) for plugin in (None, {}))
    assert math.isnan(stock["1.running_mean"][0])
    assert patched == on_ranks(train_statistics, stage, {}, [0, 1, 3])


def test_torch_func_can_call_the_engine_with_buffers_of_its_own():
    def work(plugin):
        switch_plugin(plugin)
        (engine := probe.build(Case(0), with_statistics()[:2])).eval()
        stacked = {name: torch.stack([each, each + 1]) for name, each in engine.named_buffers()}
        return torch.func.vmap(lambda each: torch.func.functional_call(engine, each, (torch.ones(2, 3),)))(
            stacked
        ).tolist()

    assert on_ranks(work, {}) == on_ranks(work, None)


def test_statistics_of_a_finite_batch_stay():
    assert on_ranks(train_statistics, 2, {}, range(4), None, 2)["1.num_batches_tracked"] == 4


def test_a_spike_leaves_no_trace_in_the_buffers():
    def work():
        switch_plugin({"skip_spikes": 10})
        (model := with_statistics()).register_buffer("grid", torch.zeros(3).expand(2, 3))
        engine = probe.build(Case(2), model, torch.optim.SGD(model.parameters(), 1e-3))
        with captured_messages():
            for step in range(22):
                engine.backward(engine(rows(step)).square().mean() * (1e4 if step == 21 else 1))
                engine.step()
        return engine.skipped_steps, int(model[1].num_batches_tracked)

    assert on_ranks(work) == (1, 21)


def test_the_copies_are_bounded():
    def work():
        model, copies = (
            torch.nn.Sequential(*(torch.nn.BatchNorm1d(size) for size in (2**21, 2**20, 3))),
            buffers.BufferCopies(),
        )
        copies.take(model)
        return [each.module.num_features for each in copies._modules]

    assert on_ranks(work, ranks=1) == [3, 2**20]


def clean(model):
    for param in model.parameters():
        param.grad.nan_to_num_(0, 0, 0)


def cleaned_by_a_hook(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *call: clean(model))
    return optimizer


def cleaned_by_a_wrapper(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    optimizer.step = lambda step=optimizer.step: clean(model) or step()
    return optimizer


def not_stepped(model):
    return torch.optim.AdamW(model.layers[0].parameters(), 0.1)


def with_a_hook_that_only_looks(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *call: None)
    return optimizer


def train_through_nans(make_optimizer, plugin):
    import deepspeed

    switch_plugin(plugin)
    model = probe.make_model((3,), (3,))
    engine, *_ = deepspeed.initialize(model=model, optimizer=make_optimizer(model), config=Case().deepspeed_config())
    with captured_messages() as warnings:
        for _ in range(3):
            output = sum((layer.weight * torch.tensor(each)).sum() for layer, each in zip(model.layers, GRADIENTS))
            engine.backward(output)
            engine.step()
    return [layer.weight.tolist() for layer in model.layers], engine.skipped_steps, warnings


GRADIENTS = ([1.0, 2.0, 3.0], [1.0, math.nan, 3.0])


@pytest.mark.parametrize("make_optimizer", [cleaned_by_a_hook, cleaned_by_a_wrapper, not_stepped])
def test_a_nan_that_is_never_applied_skips_nothing(make_optimizer):
    stock, (weights, skipped, warnings) = (
        on_ranks(train_through_nans, make_optimizer, each) for each in (None, AUDITED)
    )
    assert (weights, skipped) == stock[:2] and weights[0][0] < 0
    assert not any("Audit" in text or "skipped" in text for text in warnings), warnings


def test_a_hook_that_cleans_nothing_does_not_let_a_nan_in():
    weights, skipped, warnings = on_ranks(train_through_nans, with_a_hook_that_only_looks, {})
    assert (weights, skipped) == ([[0.0] * 3] * 2, 3) and "layers.1.weight" in warnings[0]


def test_a_nan_is_traced_to_its_own_parameter_on_an_untested_release():
    def work():
        import deepspeed

        deepspeed.__version__ += ".post1"
        switch_plugin({})
        engine = probe.build(Case(clip=1.0), probe.make_model((3,), (3,)))
        with captured_messages() as warnings:
            probe.train(engine, GRADIENTS)
        return "".join(warnings)

    assert "too large to square in layers.1.weight." in on_ranks(work)


def test_a_loss_in_a_buffer_that_is_written_again_is_remembered():
    """A replayed CUDA graph reuses its output buffer like this."""

    def work():
        class Replayed(torch.autograd.Function):
            forward = staticmethod(lambda context, loss: buffer.data.copy_(loss))
            backward = staticmethod(lambda context, gradient: gradient)

        switch_plugin({"disable": "second-run"})  # That would find the micro-batch without its loss.
        engine, buffer = probe.build(Case(2, accumulation=2), probe.make_model((3,), value=1.0)), torch.zeros(())
        with captured_messages() as warnings:
            for gradient in reversed(GRADIENTS):
                engine.backward(Replayed.apply(engine([gradient])))
                engine.step()
        return warnings

    assert "in micro-batch 1 of 2" in on_ranks(work)[0]
