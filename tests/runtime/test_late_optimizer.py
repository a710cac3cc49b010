"""An optimizer that arrives or changes after initialize() is repaired and audited like the first."""

import math

import pytest
from helpers import on_ranks

import ds_gradfix
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case

pytestmark = pytest.mark.any_release


def sgd(params):
    return torch.optim.SGD(params, 0.5)


def configure(engine):
    engine._configure_optimizer(sgd, list(engine.module.parameters()))


def assign(engine):
    if hasattr(engine, "_configure_compression_scheduler"):  # Older releases need these for a step.
        engine.quantizer, engine.compression_scheduler = None, engine._configure_compression_scheduler()
    engine.optimizer = sgd(engine.module.parameters())


WAYS = {
    "configured late": (0, False, configure),
    "assigned late": (0, False, assign),
    "configured again": (0, True, configure),
    "replaced": (0, True, assign),
    "configured late under ZeRO-2": (2, False, configure),
}


@pytest.mark.parametrize(("stage", "has_first", "change"), WAYS.values(), ids=WAYS)
def test_it_skips_a_nan_and_passes_the_audit(stage, has_first, change):
    def work():
        import deepspeed

        switch_plugin(AUDITED)
        model, config = probe.make_model((4,)), Case(stage * has_first).deepspeed_config()
        first = torch.optim.AdamW(model.parameters(), 7.0) if has_first else None
        engine, *_ = deepspeed.initialize(model=model, optimizer=first, config=config)
        engine._config.zero_optimization_stage, engine._config.zero_enabled = stage, stage > 0
        engine._support_torch_style_backward = True
        change(engine)
        with captured_messages() as warnings:
            for gradient in (1.0, math.nan, 2.0):
                probe.train(engine, [gradient])
        return probe.read(engine).tolist(), engine.skipped_steps, len(warnings), ds_gradfix.last_audit(engine).passed

    weights, skipped, warnings, passed = on_ranks(work)
    assert (weights, skipped, warnings) == ([-1.5] * 4, 1, 1) and {"gradient", "update"} <= set(passed)


class PassingOn:
    def __init__(self, optimizer):
        self.inner = optimizer

    def __getattr__(self, name):
        return getattr(self.inner, name)


class GoingPast(PassingOn):
    def step(self):
        pass


@pytest.mark.parametrize("proxy", [PassingOn, GoingPast])
def test_a_proxy_around_deepspeeds_optimizer_is_named_only_if_steps_go_past_that(proxy):
    def work():
        switch_plugin({})
        engine = probe.build(Case(precision="fp16"), probe.make_model((4,)))
        engine.optimizer = proxy(engine.optimizer)
        with captured_messages() as warnings:
            probe.train(engine, [1.0]), probe.train(engine, [1.0])
        return ["neither repaired nor checked" in text for text in warnings]

    assert on_ranks(work) == ([True] if proxy is GoingPast else [])
