"""Every tensor of the plugin's is on the right device, as far as a pretend GPU can tell."""

import math
from dataclasses import replace

import pytest
from helpers import on_ranks, train

import ds_gradfix
from ds_gradfix.compat import parallel
from ds_gradfix.fingerprint import sketch
from ds_gradfix.patches import _frozen_slices, frozen_params
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import RanksFailed
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.scenarios import CLIP, FAMILIES, SCENARIOS

# The cases are one replayed scenario of each patch, and for each family a run in which every callback has work.
EVENTFUL = dict(
    steps=5,
    clip=CLIP,
    optimizer="momentum",
    unused="always",
    frozen_later=("middle",),
    fault=InjectedFault(math.nan, 2),
)
CASES = {
    **{each.patch: each.case for each in SCENARIOS if each.runner is None},
    **{name: replace(case, **EVENTFUL) for name, case in FAMILIES.items()},
}


def train_on_pretend_gpu(case, plant=None):
    from pretend_gpu import on_gpu, pretend_gpu

    frozen_params.SMALL, _frozen_slices.BLOCK = 0, 4
    if plant:
        plant()
    ds_gradfix.apply()
    with pretend_gpu(), captured_messages() as warnings:
        trainee = train(case)
        norm, stocks = (
            trainee.engine.get_global_grad_norm(),
            getattr(trainee.engine.optimizer, "_global_grad_norm", None),
        )
        assert not torch.is_tensor(stocks) or on_gpu(norm) == on_gpu(stocks)
    masters = {on_gpu(master) for master in trainee.adapter.masters()}
    assert masters == {not case.offload}
    return [text for text in warnings if "was skipped" not in text]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_no_tensor_is_on_the_wrong_device(name):
    assert on_ranks(train_on_pretend_gpu, CASES[name], ranks=CASES[name].ranks) == []


def test_a_host_tensor_in_a_collective_is_caught():
    def plant():
        parallel.on_any_rank = lambda engine, flag: bool(parallel.reduce_everywhere(engine, parallel.torch.zeros(1)))

    with pytest.raises(RanksFailed, match="allreduce_ was given a tensor on the host"):
        on_ranks(train_on_pretend_gpu, Case(stage=2), plant)


def test_a_missing_move_is_caught():
    def plant():
        sketch.signs_on = lambda device, dtype, right=sketch.signs_on: right(device, dtype).cpu()

    (text,) = on_ranks(train_on_pretend_gpu, FAMILIES["zero2-offload"], plant)
    assert "The audit failed" in text and "on the GPU and on the host" in text
