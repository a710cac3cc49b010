"""Faults that no catalogue knows, planted in real DeepSpeed. The audit must flag each, and name the tensor."""

import functools
import sys
from dataclasses import replace

import pytest
from helpers import as_a_fork, build, on_ranks

import ds_gradfix
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.plugin import OBSERVED
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import CLIP, FAMILIES
from ds_gradfix.verify.scenarios.streams import HEAD_FITS, overlapping
from ds_gradfix.verify.streams.check import check_streams

ZERO2 = Case(stage=2, precision="bf16", optimizer="adam", clip=CLIP)


def findings_after(case, plant, steps=1, **settings):
    """Take a healthy step, plant the fault, and return the findings of the last step."""

    def work():
        ds_gradfix.apply(**settings)
        trainee = build(case)
        trainee.step(0)
        assert ds_gradfix.last_audit(trainee.engine).findings == []
        plant(trainee)
        for step in range(steps):
            trainee.step(1 + step)
        return ds_gradfix.last_audit(trainee.engine).findings

    return on_ranks(work, ranks=case.ranks)


def around(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, as_a_fork(functools.partial(wrapper, original)))


def after_clipping(trainee, spoil):
    """spoil(gradients) gets this rank's parts by name, between DeepSpeed's clipping and the optimizer."""
    names = {param: name for name, param in trainee.params.items()}

    def clip(original, *args, **kwargs):
        result = original(*args, **kwargs)
        pieces = (each for each in trainee.adapter.master_slices if each.master.grad is not None)
        spoil({names[each.param]: each.of(each.master.grad).view(-1) for each in pieces})
        return result

    from deepspeed.runtime import bf16_optimizer

    wrapper = trainee.engine.optimizer
    if hasattr(wrapper, "unscale_and_clip_grads"):
        around(wrapper, "unscale_and_clip_grads", clip)
    elif isinstance(wrapper, bf16_optimizer.BF16_Optimizer):
        around(bf16_optimizer, "clip_tensors_by_global_norm", clip)
    else:
        around(trainee.engine, "clip_fp32_gradients", clip)


def on(name, change):
    return lambda gradients: name in gradients and change(gradients[name])


def swap(gradients):
    if {"stem.bias", "optional.bias"} <= set(gradients):
        one, other = gradients["stem.bias"], gradients["optional.bias"]
        kept = one.clone()
        one.copy_(other), other.copy_(kept)


@pytest.mark.long
@pytest.mark.any_release
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "pipeline"])
def test_a_flipped_sign_in_one_small_tensor_in_every_family(family):
    case = replace(FAMILIES[family], clip=CLIP)
    (finding,) = findings_after(case, lambda it: after_clipping(it, on("stem.bias", torch.neg_)))
    assert (finding.kind, finding.parameters, finding.patches) == ("gradient", ("stem.bias",), ())
    assert "They are -1 times the expected one." in finding.text and "No known defect fits" in finding.text


@pytest.mark.long
@pytest.mark.parametrize(
    ("spoil", "names", "words"),
    [
        (swap, ("stem.bias", "optional.bias"), "No factor, micro-batch or rank explains it"),
        (on("early.weight", lambda it: it.copy_(it.roll(1))), ("early.weight",), "about the right size"),
        (on("early.weight", lambda it: it.copy_(it.view(7, 7).T.flatten())), ("early.weight",), "about the right size"),
        (on("head.bias", lambda it: it.mul_(1.05)), ("head.bias",), "1.05 times"),
        (on("head.bias", lambda it: it[3].zero_()), ("head.bias",), "off by"),
        (on("head.bias", lambda it: it.zero_()), ("head.bias",), "Nothing of it reached the optimizer."),
        (on("head.bias", lambda it: it[0].fill_(torch.nan)), ("head.bias",), "It is NaN"),
        (on("late.weight", lambda it: it.copy_(it.to(torch.float8_e5m2))), ("late.weight",), "off by"),
    ],
    ids=["swap", "shift", "transpose", "5%", "one element", "zeros", "nan", "fp8"],
)
def test_a_spoiled_gradient(spoil, names, words):
    finding, *_ = findings_after(ZERO2, lambda it: after_clipping(it, spoil))
    assert (finding.kind, finding.parameters) == ("gradient", names) and words in finding.text, finding.text


def weigh_micro_batches(weights):
    """Return a fault that gives each micro-batch its weight inside ZeRO-2's own reduction."""

    def plant(trainee):
        engine = trainee.engine

        def average(original, tensor, *args, **kwargs):
            return original(tensor.mul_(weights[engine.micro_steps % len(weights)]), *args, **kwargs)

        around(engine.optimizer, "average_tensor", average)

    return plant


@pytest.mark.long
@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ([1, 0, 0, 1], "Micro-batches 2 and 3 of 4 did not count."),
        ([1, 1, 2], "Micro-batch 3 of 3 counted twice."),
        ([0] * 31 + [1], "Micro-batches 1 to 31 of 32 did not count."),
        ([1 / 8] * 8, "Every gradient is 1/8 of the expected one, which is the accumulation count."),
        ([2], "Every gradient is 2 times the expected one, which is the number of ranks."),
        ([0.25, 0.5, 1], "The micro-batches counted 0.25, 0.5, 1 times"),
    ],
)
def test_a_wrong_weight_of_a_micro_batch(weights, words):
    (finding,) = findings_after(replace(ZERO2, accumulation=len(weights)), weigh_micro_batches(weights))
    assert words in finding.text and len(finding.parameters) == 10, finding.text


def test_a_missing_rank():
    def plant(trainee):
        weigh_micro_batches([int(trainee.replica != 3)])(trainee)

    (finding,) = findings_after(replace(ZERO2, ranks=4), plant)
    assert "Rank 3's part is missing." in finding.text


def test_a_missing_reduction():
    def plant(trainee):
        trainee.engine.allreduce_no_retain = lambda *args, **kwargs: None

    gradient, replicas = findings_after(Case(), plant)
    assert "Each rank received its own gradient" in gradient.text and replicas.kind == "replicas"


def test_gradients_that_are_never_cleared():
    def plant(trainee):
        trainee.engine.zero_grad = lambda: None

    (finding,) = findings_after(Case(), plant, steps=2)
    assert "The previous step's gradient is still in it, with a weight of 1." in finding.text


def test_a_loss_that_is_divided_twice():
    def plant(trainee):
        around(torch.Tensor, "backward", lambda backward, loss, **options: backward(loss / 4, **options))

    (finding,) = findings_after(replace(ZERO2, accumulation=4), plant)
    assert "Every gradient is 1/4 of the expected one, which is the accumulation count." in finding.text


def test_a_norm_that_leaves_a_tensor_out():
    def plant(trainee):
        def norm(original, gradients, params, *args, **kwargs):
            return original(gradients[1:], params[1:], *args, **kwargs)

        around(trainee.engine.optimizer, "get_grad_norm_direct", norm)

    (finding,) = findings_after(ZERO2, plant)
    assert "but the reported norm after clipping is 0.01." in finding.text


def test_tied_weights_that_the_stages_do_not_add_up():
    def plant(trainee):
        from deepspeed.runtime.pipe import schedule

        trainee.engine._INSTRUCTION_MAP[schedule.ReduceTiedGrads] = as_a_fork(lambda engine: None)

    findings = findings_after(Case(stage=1, pipeline=2, tied=True, accumulation=2), plant)
    assert {each.parameters for each in findings} == {("tied_modules.tied.weight",)}


def in_kernel(spoil):
    """spoil(kernel, weights, gradients, means, squares, ...) stands in for Adam's arithmetic."""
    module = torch.optim.AdamW.step.__module__  # On older torch, AdamW has a kernel of its own.
    return lambda trainee: around(sys.modules[module], module.rpartition(".")[2], spoil)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda kernel, *args, **options: None, "They did not move"),
        (lambda kernel, *args, lr, **options: kernel(*args, lr=lr * 1.5, **options), "1.5 times as far"),
        (lambda kernel, *args, weight_decay, **options: kernel(*args, weight_decay=0.1, **options), "its settings"),
        (lambda kernel, w, g, m, *more, **options: kernel(w, g, [m[0].clone()], *more, **options), "optimizer state"),
    ],
    ids=["nothing", "learning rate", "decay", "state"],
)
def test_a_wrong_kernel(spoil, words):
    (finding,) = findings_after(ZERO2, in_kernel(spoil))
    assert finding.kind == "update" and words in finding.text and "head.bias" in finding.parameters, finding.text


def test_a_group_that_is_stepped_with_anothers_learning_rate():
    def plant(trainee):
        trainee.engine.optimizer.sub_group_to_group_id[1] = 0

    (finding,) = findings_after(Case(stage=3, groups=2), plant)
    assert "1.33 times as far" in finding.text and "stem.bias" in finding.parameters
    assert "stem.weight" not in finding.parameters


def test_a_kernel_that_does_nothing_under_an_optimizer_that_cannot_be_predicted():
    def work():
        ds_gradfix.apply(audit_every=11)
        model = probe.make_model((4,), (4,))
        engine = probe.build(Case(stage=2), model, torch.optim.RMSprop(model.parameters()))
        sys.modules["torch.optim.rmsprop"].rmsprop = lambda *args, **kwargs: None
        probe.train(engine, *[[1.0, 2.0]] * 11)
        return ds_gradfix.last_audit(engine).findings

    (finding,) = on_ranks(work)
    assert "no weight moved" in finding.text and len(finding.parameters) == 2


def test_a_lost_copy_back():
    def plant(trainee):
        trainee.engine.optimizer._reassign_or_swap_out_partitioned_parameters = lambda group: None

    (finding,) = findings_after(Case(stage=3, precision="bf16"), plant)
    assert finding.kind == "weights" and "The update has not reached the model." in finding.text


def test_a_lost_all_gather():
    def plant(trainee):
        from deepspeed.runtime.zero import stage_1_and_2

        stage_1_and_2.all_gather_dp_groups = lambda **arguments: None

    assert [each.kind for each in findings_after(ZERO2, plant)] == ["replicas"]


@pytest.mark.any_release
@pytest.mark.parametrize("family", ["fused", "unfused", "bf16-optimizer", "zero2", "zero2-offload", "zero3"])
def test_an_edit_that_the_step_undoes(family):
    def plant(trainee):
        import deepspeed

        weight = trainee.model.head.weight
        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            weight.data[4, 2] += 0.1

    case = replace(FAMILIES[family], precision="bf16") if family == "zero3" else FAMILIES[family]
    (finding,) = findings_after(case, plant, disable="weight-edits")
    assert (finding.kind, finding.parameters) == ("weights", ("head.weight",)) and "has undone that" in finding.text


def test_a_scheduler_that_holds_another_optimizer_for_the_same_weights():
    def plant(trainee):
        other = torch.optim.SGD(trainee.model.parameters(), lr=1)
        trainee.engine.lr_scheduler = torch.optim.lr_scheduler.StepLR(other, 1, 0.25)

    (finding,) = findings_after(ZERO2, plant, steps=2, disable="audit-stop")
    assert finding.kind == "rate" and len(finding.parameters) == 10
    assert "group 0 is stepped at a learning rate of 0.4444, but the scheduler reports 0.25." in finding.text


def under_the_bad_schedule(case, plugin):
    report = check_streams(case, plugin, schedules=1)[0]
    (late,) = report.disturbed.values()
    assert report.in_order.accused == ()
    return bool(late.departure_from(report.in_order)), late.accused


@pytest.mark.long
@pytest.mark.any_release
@pytest.mark.parametrize("zero", [HEAD_FITS, {}], ids=["refill", "oversized"])
def test_stocks_races_are_neither_hidden_nor_missed(zero):
    is_wrong, accused = under_the_bad_schedule(overlapping(zero), OBSERVED)
    assert bool(accused) == is_wrong == under_the_bad_schedule(overlapping(zero), None)[0]


def test_a_stream_that_does_not_wait(monkeypatch):
    prepare_cpu()
    from ds_gradfix.verify.streams.clocks import Stream

    def wait_stream(self, other, wait=Stream.wait_stream):
        if other.internal or self.name != "default":  # The compute stream no longer waits for the reduction.
            wait(self, other)

    monkeypatch.setattr(Stream, "wait_stream", wait_stream)
    is_wrong, accused = under_the_bad_schedule(overlapping(HEAD_FITS), OBSERVED)
    assert is_wrong and "head.weight" in accused
