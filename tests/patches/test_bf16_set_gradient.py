"""Under BF16_Optimizer, a script that only reads gradients, or writes them back, trains as on stock."""

from dataclasses import replace

import pytest
import torch
from helpers import on_ranks
from script_loops import CASES, start, update_of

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


def test_reading_and_writing_back_change_no_bit():
    def write_back(utils, param):
        gradient = utils.safe_get_full_grad(param)
        utils.safe_set_full_grad(param, gradient.nan_to_num())
        return str(gradient.dtype), gradient.tolist()

    def past_the_getter(utils, param):
        utils.safe_get_full_grad(param), utils.safe_set_full_grad(param, param.grad.clone())

    def twice(utils, param):
        gradient = utils.safe_get_full_grad(param)
        utils.safe_set_full_grad(param, gradient), utils.safe_set_full_grad(param, gradient)

    def work():
        stock, (first, last) = train(write_back, {"disable": ["bf16-set-gradient"]})
        patched, (our_first, our_last) = train(write_back, {})
        assert patched == stock and our_first == first and our_last[0][0] == last[0][0]
        assert from_all_ranks(our_last) == [our_last] * 2
        for edit in (past_the_getter, twice):
            assert train(edit, {})[0] == stock

    on_ranks(work)


def test_a_write_before_the_reduction_stops_the_run():
    def work():
        with pytest.raises(ds_gradfix.GradfixError, match=r"before it is reduced.*disable=bf16-set-gradient"):
            train(lambda utils, param: utils.safe_set_full_grad(param, torch.zeros_like(param)), {})

    on_ranks(work)


def test_a_write_counts_even_if_it_equals_what_is_left_in_grad():
    def work():
        engine, (_, model, *_) = start(replace(CASES["bf16-optimizer"], accumulation=2))
        from deepspeed.utils import safe_get_full_grad, safe_set_full_grad

        first, second = (layer.weight for layer in model.layers)
        probe.train(engine, [0.0, 4.0])
        engine.backward(engine([4.0]))
        kept = safe_get_full_grad(first).clone()
        for param, value in ((first, 0 * kept), (first, kept), (second, 0 * kept)):
            safe_set_full_grad(param, value)
        engine.step()
        return update_of(engine)

    assert on_ranks(work) == [2.0, 0.0]
