"""What scripts do on purpose is no fault. Where the audit can follow it, the gradient still counts as passed."""

from dataclasses import replace

import pytest
from helpers import build, on_ranks, outcome_of

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import CLIP, FAMILIES
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

KINDS = ["plain", "unfused", "bf16-optimizer", "zero1", "zero2", "zero2-offload", "zero3", "zero3-offload"]


def not_judged(case, one_step):
    """one_step(trainee, loss) makes an optimizer step. Return what the audits of three such steps have left out."""

    def work():
        ds_gradfix.apply(strict=True)
        with captured_messages() as warnings:
            trainee, left_out, batches = build(case), {}, iter(range(99))
            for step in range(3):
                one_step(trainee, lambda: trainee.engine(*trainee.batch(0, next(batches))))
                record = ds_gradfix.last_audit(trainee.engine)
                assert record.step == step + 1 and not set(record.passed) & set(record.not_judged)
                left_out.update(record.not_judged)
        assert warnings == []
        return left_out

    return on_ranks(work, ranks=case.ranks)


def stock_loss_after(case, one_step):
    def work():
        trainee = build(case)

        def loss():
            return trainee.engine(*trainee.batch(0, 0))

        one_step(trainee, loss)
        return float(loss())

    return on_ranks(work, ranks=case.ranks)


def without_padding(case):
    """Stock's setters raise for a parameter that ZeRO-3 has padded."""
    return replace(case, ranks=1) if case.stage == 3 else case


def between(edit):
    def one_step(trainee, loss):
        trainee.engine.backward(loss())
        edit(trainee)
        trainee.engine.step()

    return one_step


@pytest.mark.parametrize("family", KINDS)
def test_hooks_on_the_loss_and_on_a_gradient(family):
    def one_step(trainee, loss):
        value = loss()
        value.register_hook(lambda gradient: gradient / 2)
        with trainee.model.head.bias.register_hook(lambda gradient: -gradient.flip(0)):
            trainee.engine.backward(value)
        trainee.engine.step()

    assert not_judged(replace(FAMILIES[family], clip=CLIP), one_step) == {}


@pytest.mark.parametrize("family", ["plain", "zero2"])
def test_a_loss_that_is_changed_in_place_after_a_hook(family):
    def one_step(trainee, loss):
        engine = trainee.engine
        for _ in range(2):
            value = loss()
            value.register_hook(lambda gradient: gradient * 3)
            value /= 5
            engine.backward(value)
            engine.step()

    assert not_judged(replace(FAMILIES[family], accumulation=2), one_step) == {}


@pytest.mark.long
@pytest.mark.parametrize("family", KINDS)
def test_uneven_accumulation_with_several_losses(family):
    def one_step(trainee, loss):
        engine = trainee.engine
        for left in reversed(range(1 + engine.global_steps)):
            engine.set_gradient_accumulation_boundary(left == 0)
            engine.backward(loss() + 0.5 * loss())
        engine.step()

    assert not_judged(replace(FAMILIES[family], accumulation=2), one_step) == {}


@pytest.mark.parametrize("family", ["plain", "unfused", "zero2"])
def test_two_backwards_through_one_graph(family):
    def one_step(trainee, loss):
        value = loss()
        trainee.engine.backward(value, retain_graph=True)
        trainee.engine.backward(value.square())
        trainee.engine.step()

    assert not_judged(FAMILIES[family], one_step) == {}


def test_a_gradient_penalty():
    def one_step(trainee, loss):
        # Newer releases refuse autograd.grad through the engine's outputs.
        value, weight = trainee.model(*trainee.batch(0, 0)), trainee.model.head.weight
        (slope,) = torch.autograd.grad(value, weight, create_graph=True)
        trainee.engine.backward(value + slope.square().sum())
        trainee.engine.step()

    assert not_judged(Case(), one_step) == {}


@pytest.mark.long
@pytest.mark.skipif(within(installed_release(), "<0.15.3"), reason="safe_set_full_grad came with 0.15.3")
@pytest.mark.parametrize("family", KINDS)
def test_safe_set_full_grad(family):
    def edit(trainee):
        from deepspeed.utils import safe_get_full_grad, safe_set_full_grad

        bias = trainee.model.head.bias
        safe_set_full_grad(bias, -2 * safe_get_full_grad(bias))

    case = without_padding(FAMILIES[family])
    assert not_judged(case, between(edit)) == {"gradient": "the script changes gradients itself: head.bias"}


@pytest.mark.parametrize(
    "edit",
    [
        lambda bias: bias.grad.data.mul_(0.5),
        lambda bias: torch.nn.utils.clip_grad_norm_([bias], 1e-4),
        lambda bias: setattr(bias, "grad", None),
        lambda bias: bias.grad.neg_(),
        lambda bias: bias.grad.copy_(bias.grad.roll(2)),
    ],
    ids=["data", "clip", "none", "sign", "order"],
)
def test_an_edit_of_the_gradient(edit):
    left_out = not_judged(Case(clip=CLIP), between(lambda trainee: edit(trainee.model.head.bias)))
    assert left_out == {"gradient": "the script changes gradients itself: head.bias"}


def test_a_hook_after_accumulation():
    def halve(param):
        param.grad /= 2

    def one_step(trainee, loss):
        if not trainee.engine.global_steps:
            trainee.model.head.bias.register_post_accumulate_grad_hook(halve)
        between(id)(trainee, loss)

    assert not_judged(Case(), one_step) == {"gradient": "the script changes gradients itself: head.bias"}


@pytest.mark.parametrize("family", ["plain", "zero1", "zero3"])
def test_a_backward_that_is_thrown_away(family):
    def one_step(trainee, loss):
        engine = trainee.engine
        engine.set_gradient_accumulation_boundary(False)
        engine.backward(loss())
        engine.optimizer.zero_grad()
        engine.set_gradient_accumulation_boundary(True)
        between(id)(trainee, loss)

    assert not_judged(FAMILIES[family], one_step) == {}


@pytest.mark.parametrize("family", ["bf16-optimizer", "zero2", "zero3"])
def test_a_master_weight_that_is_set_through_deepspeed(family, release, assert_right):
    case = without_padding(FAMILIES[family])

    def edit(trainee):
        from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

        bias = trainee.model.head.bias
        safe_set_full_fp32_param(bias, safe_get_full_fp32_param(bias) / 2)

    # These releases build an fp16 wrapper instead, whose master weights stock's accessors cannot reach.
    if family == "bf16-optimizer" and within(release, ">=0.17.6,<0.18.5"):
        audited, stock = (outcome_of(run, case, between(edit)) for run in (not_judged, stock_loss_after))
        assert_right(audited, lambda: stock, is_listed=True)
    else:
        assert not_judged(case, between(edit)) == {}


def test_an_ema_that_is_swapped_in_and_out():
    def swap_twice(trainee):
        for _ in range(2):
            trainee.model.head.weight.data.neg_()

    assert not_judged(FAMILIES["zero2"], between(swap_twice)) == {}


def test_a_nudge_that_is_taken_back_but_for_rounding():
    def nudge(trainee):
        for param in trainee.params.values():
            param.data.add_(0.013).sub_(0.013)

    assert not_judged(replace(FAMILIES["zero2"], precision="bf16"), between(nudge)) == {}


def test_a_learning_rate_that_is_set_over_the_schedulers():
    def edit(trainee):
        trainee.engine.optimizer.param_groups[0]["lr"] = 0.01

    assert list(not_judged(FAMILIES["zero2"], between(edit))) == ["rate"]


def test_a_hook_on_the_optimizers_step():
    def shrink(optimizer, *ignored):
        optimizer.param_groups[0]["params"][0].data.mul_(0.9)

    def edit(trainee):
        trainee.adapter.inner.register_step_post_hook(shrink)

    assert list(not_judged(FAMILIES["zero2"], between(edit))) == ["update"]
