"""Under BF16_Optimizer, a script that only reads gradients, or writes them back, trains as on stock."""

from dataclasses import replace

import pytest
import torch
from helpers import on_ranks
from script_loops import CASES, start

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.ranks import from_all_ranks
from ds_gradfix.verify.replay import probe
from ds_gradfix.versions import within

pytestmark = [
    pytest.mark.any_release,
    pytest.mark.skipif(
        within(installed_release(), "<0.15.3") or within(installed_release(), ">=0.17.6,<=0.18.4"),
        reason="this release lacks safe_set_full_grad, or never chooses BF16_Optimizer",
    ),
]


def train(edit, plugin):
    """Returns the master weights, and what `edit` has returned in each micro-batch."""
    from deepspeed import utils

    engine, _ = start(replace(CASES["bf16-optimizer"], accumulation=2), plugin)
    seen = []
    for gradient in (1.01, 0.003):
        engine.backward(engine([gradient * (1 + probe.rank())] * 2))
        seen.append([edit(utils, param) for param in engine.parameters()])
        engine.step()
    return [utils.safe_get_full_fp32_param(param).tolist() for param in engine.parameters()], seen


def test_reading_and_writing_back_keep_stocks_bits():
    def write_back(utils, param):
        gradient = utils.safe_get_full_grad(param)
        utils.safe_set_full_grad(param, gradient.nan_to_num())
        return str(gradient.dtype), gradient.tolist()

    def work():
        (stock, (first, last)), (patched, (our_first, our_last)) = (train(write_back, each) for each in (None, {}))
        assert patched == stock and our_first == first and our_last[0][0] == last[0][0]
        assert from_all_ranks(our_last) == [our_last] * 2
        past_the_getter = train(lambda utils, param: utils.safe_set_full_grad(param, param.grad), {})[0]
        assert past_the_getter == stock

    on_ranks(work)


def test_a_write_before_the_reduction_stops_the_run():
    def work():
        with pytest.raises(ds_gradfix.GradfixError, match=r"before it is reduced.*disable=bf16-set-gradient"):
            train(lambda utils, param: utils.safe_set_full_grad(param, torch.zeros_like(param)), {})

    on_ranks(work)
