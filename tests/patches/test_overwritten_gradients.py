"""The norm stands in for DeepSpeed's scan, so it must also see what the user writes after the backward."""

import math

import pytest
from helpers import build, on_ranks, train

from ds_gradfix.verify.harness.plugin import PATCHED, switch_plugin
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.versions import within


@pytest.mark.parametrize("offload", [False, True])
def test_the_step_is_skipped(offload, release):
    def work(plugin):
        import deepspeed.utils
        import torch

        switch_plugin(plugin)
        trainee = build(Case(stage=2, precision="fp16", scale_window=100, offload=offload))
        engine, weight = trainee.engine, trainee.model.head.weight
        engine.backward(engine(torch.ones(4, 5, dtype=torch.float16)).float().mean())
        deepspeed.utils.safe_set_full_grad(weight, torch.full_like(weight, float("inf")))
        engine.step()
        return engine.skipped_steps

    leaves_a_trace = not offload or within(release, ">=0.17.1")  # Older releases do not scan an offloaded value.
    assert (on_ranks(work, None), on_ranks(work, PATCHED)) == (leaves_a_trace, 1)


@pytest.mark.any_release
def test_a_script_reads_the_present_gradient_after_a_skip():
    def work():
        import deepspeed.utils

        switch_plugin(PATCHED)
        trainee = train(Case(stage=2, precision="bf16", steps=2, fault=InjectedFault(math.nan)))
        trainee.engine.backward(trainee.engine(*trainee.batch(2, 0)))
        return trainee.engine.skipped_steps, bool(
            deepspeed.utils.safe_get_full_grad(trainee.model.head.weight).isfinite().all()
        )

    assert on_ranks(work) == (1, True)
