"""ZeRO-3 can gather weights in a coarser form than it keeps them in. The precision that this loses is no edit."""

from unittest import mock

import pytest
from helpers import on_ranks

import ds_gradfix
from ds_gradfix.runtime.state import state_of
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import scratch_folder
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.replay.trial import run_trial
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release
needs_autocast = pytest.mark.skipif(within(installed_release(), "<0.17.2"), reason="no torch_autocast")
WITHOUT_THE_PATCH = {"disable": ["weight-edits"]}
QUANTIZED = {"precision": "fp16", "zero": {"zero_quantized_weights": True}}
FINE = 0.123456  # Neither bf16 nor fp16 can represent it.


class Quantizer:
    """Stands in for the CUDA kernel."""

    Symmetric = None

    def quantize(self, weights, *_):
        scale = weights.float().abs().max().reshape(1) / 127
        return (weights.float() / scale).round().to(torch.int8), scale

    def dequantize(self, numbers, scales, *_):
        return (numbers.view(len(scales), -1) * scales[:, None]).half().view(numbers.shape)


def build(**options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
    zero = {"stage3_param_persistence_threshold": 1000, **options.pop("zero", {})}
    return probe.build(Case(stage=3, clip=0.0, zero=zero, **options), model)


def forward(engine):
    inputs = torch.full((2, 16), 0.3, dtype=engine.module[0].weight.dtype, requires_grad=True)
    return engine(inputs).float().square().mean() / 100


def write(engine, change):
    from deepspeed.runtime.zero import GatheredParameters

    with GatheredParameters(list(engine.parameters()), modifier_rank=0), torch.no_grad():
        for param in engine.parameters():
            change(param)


def swap(param):
    kept = param.clone()
    param.zero_().copy_(kept)


def nudge(param):
    param.add_(0.004).sub_(0.004)


def masters(engine):
    return torch.cat(state_of(engine).adapter.masters()).tolist()


def with_quantizer():
    from deepspeed.ops.op_builder.cpu import NotImplementedBuilder

    return mock.patch.object(NotImplementedBuilder, "load", Quantizer)


def undo_edits(plugin, change, moment, options):
    switch_plugin(plugin)
    with captured_messages() as warnings, with_quantizer():
        engine = build(**options)
        for _ in range(3):
            engine.empty_partition_cache()  # The next forward then gathers the small parameters too.
            if moment == "after an evaluation":
                with torch.no_grad():
                    forward(engine)
            if moment != "after the backward":
                write(engine, change)
            engine.backward(forward(engine))
            if moment == "after the backward":
                write(engine, change)
            engine.step()
    return masters(engine), warnings


each_moment = pytest.mark.parametrize("moment", ["before the forward", "after an evaluation", "after the backward"])


@pytest.mark.long
@needs_autocast
@each_moment
@pytest.mark.parametrize("change", [swap, nudge])
def test_an_undone_edit_changes_no_bit_under_autocast(change, moment):
    run = (change, moment, {"autocast": "bf16"})
    assert on_ranks(undo_edits, AUDITED, *run) == (on_ranks(undo_edits, WITHOUT_THE_PATCH, *run)[0], [])


@each_moment
def test_an_undone_edit_changes_no_bit_with_quantized_weights(moment):
    run = (swap, moment, QUANTIZED)
    assert on_ranks(undo_edits, AUDITED, *run)[0] == on_ranks(undo_edits, WITHOUT_THE_PATCH, *run)[0]


def test_only_an_edit_of_quantized_weights_that_would_be_lost_stops_every_rank():
    def step_after(change, then=lambda engine: None):
        engine = build(**QUANTIZED)
        write(engine, change)
        then(engine)
        engine.backward(forward(engine) * 0)
        engine.step()
        return set(masters(engine)) == {0.5}

    def fill(param):
        if probe.rank() == 0:
            param.data.fill_(0.5)

    def work():
        with with_quantizer():
            switch_plugin({"disable": ["quantized-edits"]})
            assert not step_after(fill)
            switch_plugin({"audit_every": 0})
            with pytest.raises(ds_gradfix.GradfixError, match="disable=quantized-edits"):
                step_after(fill)
            assert step_after(fill, lambda engine: engine.optimizer.refresh_fp32_params())

    on_ranks(work)


def test_a_write_to_quantized_weights_outside_a_gather_stops_the_run_unless_it_is_undone():
    def edited(change, threshold=1000):
        engine = build(precision="fp16", zero={**QUANTIZED["zero"], "stage3_param_persistence_threshold": threshold})
        for step in range(3):
            if step == 1:
                engine.save_checkpoint(str(scratch_folder()))
                torch.distributed.barrier()
            if step == 2:
                change(engine)
            engine.backward(forward(engine)), engine.step()

    def to_bias(change):
        return lambda engine: change(engine.module[0].bias.data)

    def work():
        switch_plugin({"audit_every": 0})
        with with_quantizer():
            for change in (to_bias(swap), to_bias(nudge), lambda it: it.load_checkpoint(str(scratch_folder()))):
                edited(change)
            for threshold in (1000, 0):
                with pytest.raises(ds_gradfix.GradfixError, match="disable=quantized-edits"):
                    edited(to_bias(lambda bias: bias.fill_(0.5)), threshold)

    on_ranks(work)


def test_quantized_weights_are_watched_behind_a_proxy_of_the_optimizer_too():
    class Proxy:
        def __init__(self, optimizer):
            self.inner = optimizer

        def __getattr__(self, name):
            return getattr(self.inner, name)

    def step(engine, factor=1.0):
        engine.backward(forward(engine) * factor), engine.step()

    def work():
        switch_plugin({"audit_every": 0})
        with with_quantizer():
            engine = build(**QUANTIZED)
            engine.optimizer = Proxy(engine.optimizer)
            step(engine)
            engine.empty_partition_cache()
            with torch.no_grad():
                forward(engine)
            write(engine, swap)  # It writes the quantization's error back, which a skipped step leaves there.
            step(engine, float("inf")), step(engine), step(engine)
            engine.module[0].bias.data.fill_(0.5)
            with pytest.raises(ds_gradfix.GradfixError, match="disable=quantized-edits"):
                step(engine)

    on_ranks(work)


def test_quantized_weights_without_an_edit_get_no_warning_and_no_claim_of_a_repair():
    def work():
        switch_plugin({**AUDITED, "strict": True})
        with captured_messages() as warnings, with_quantizer():
            engine = build(**QUANTIZED)
            for _ in range(2):
                engine.backward(forward(engine))
                engine.step()
        assert ds_gradfix.last_audit(engine).not_judged["forward"] == "DeepSpeed quantises the weights"
        return ds_gradfix.status(engine).patches, warnings

    patches, warnings = on_ranks(work)
    assert patches["weight-edits"].state == patches["quantized-edits"].state == "not needed for this config"
    assert not warnings


@needs_autocast
@pytest.mark.parametrize("directly", [False, True])
def test_an_edit_keeps_all_its_bits_under_autocast(directly):
    def work():
        switch_plugin(AUDITED)
        engine = build(autocast="bf16")
        if not directly:
            write(engine, lambda param: param.fill_(FINE))
        engine.backward(forward(engine) * 0)
        with torch.no_grad():
            forward(engine)  # This leaves the small parameters gathered.
            for param in engine.parameters() if directly else ():
                param.fill_(FINE)
        engine.step()
        return set(masters(engine))

    assert on_ranks(work) == {torch.tensor(FINE).item()}


@needs_autocast
def test_a_swap_before_two_forwards_under_autocast_gives_pytorchs_update(release, assert_right):
    case = Case(stage=3, steps=2, autocast="bf16", loss="twice", edit_at=1, edit="swap")
    outcome = run_trial(case, AUDITED)
    assert_right(outcome, lambda: run_trial(case, None), within(release, "<0.17.5"))
    assert outcome.warnings == []
