"""A script that does unusual things on purpose is never stopped, and is not accused where the audit can tell."""

import functools
import sys

import pytest
from helpers import on_ranks

import ds_gradfix
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import captured_messages, switch_plugin


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))


def train(model=layers, stage=2, adjust=None, optimizer=None, scheduler=None, factor=None, steps=3, **config):
    """Returns the weights. `factor(loss, model)` gives the loss that the engine is handed."""
    import deepspeed

    model = model()
    optimizer = (optimizer or (lambda params: torch.optim.SGD(params, 0.1)))(list(model.parameters()))
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config |= {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    scheduler = scheduler and scheduler(optimizer, model)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
    torch.manual_seed(engine.global_rank)
    with pytest.MonkeyPatch.context() as patch:
        if adjust:
            adjust(engine, patch)
        for _ in range(steps * engine.gradient_accumulation_steps()):
            loss = engine(torch.randn(2, 8).to(next(model.parameters()).dtype)).float().square().mean()
            engine.backward(factor(loss, model) if factor else loss)
            engine.step()
    return [param.tolist() for param in model.parameters()]


def clamp_gradients(model):
    for param in model.parameters():
        param.grad.clamp_(-0.003, 0.003)


def clamp_weights(model):
    with torch.no_grad():
        model[0].weight.clamp_(-0.1, 0.1)


def before(name, action):
    def adjust(engine, patch):
        original = getattr(engine, name)
        setattr(engine, name, lambda *args, **kwargs: (action(engine.module), original(*args, **kwargs))[1])

    return adjust


def head_that_writes_its_gradient():
    class Head(torch.autograd.Function):
        @staticmethod
        def forward(context, hidden, weights):
            context.hidden, (context.weight,) = hidden.detach(), weights
            return hidden @ context.weight.T

        @staticmethod
        def backward(context, gradient):
            context.weight.grad = gradient.T @ context.hidden
            return gradient @ context.weight.detach(), None

    model = layers()
    model.register_forward_hook(lambda module, inputs, hidden: Head.apply(hidden, [model[0].weight]))
    return model


def one_layer_in_many_checkpoints():
    def repeat(module, inputs, hidden):
        for _ in range(128):
            hidden = hidden + torch.utils.checkpoint.checkpoint(model[0], hidden, use_reentrant=True).tanh() / 128
        return hidden

    model = layers()
    model.register_forward_hook(repeat)
    return model


def pruning_scheduler(optimizer, model):
    class Pruning(torch.optim.lr_scheduler.StepLR):
        def step(self):
            super().step()
            clamp_weights(model)

    return Pruning(optimizer, 1, 0.9)


def scheduler_of_a_temperature(optimizer, model):
    return torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(())], 0.5), 1, 0.9)


def adam_that_clamps(params):
    class Clamping(torch.optim.AdamW):
        def _init_group(self, group, *args):
            for param in group["params"]:
                param.grad.clamp_(-0.003, 0.003)
            return super()._init_group(group, *args)

    return Clamping(params)


def clip_by_largest_element(engine, patch):
    original = engine.optimizer.get_grad_norm_direct
    engine.optimizer.get_grad_norm_direct = functools.partial(original, norm_type=float("inf"))


def clamp_each_bucket(engine, patch):
    original = engine.optimizer.average_tensor
    engine.optimizer.average_tensor = lambda it, *args, **more: original(it.clamp_(-0.003, 0.003), *args, **more)


def clamp_at_end_of_backward(loss, model):
    queue = torch.autograd.Variable._execution_engine.queue_callback
    loss.register_hook(lambda gradient: queue(lambda: clamp_gradients(model)))
    return loss


def step_by_signs(engine, patch):
    module = sys.modules["torch.optim.sgd"]
    original = module.sgd
    patch.setattr(
        module, "sgd", lambda it, grads, *args, **more: original(it, [each.sign() for each in grads], *args, **more)
    )


def around_backward(enter):
    """`enter(model)` runs before each backward, and returns what to run after it."""

    def adjust(engine, patch):
        original = engine.backward

        def backward(loss):
            leave = enter(engine.module)
            original(loss)
            leave()

        engine.backward = backward

    return adjust


def halve_for_one_backward(model):
    def halve(param):
        if param.grad is not None:
            param.grad.mul_(0.5)

    return model[0].weight.register_post_accumulate_grad_hook(halve).remove


def clip_and_add_noise(model):
    def leave():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        for param in model.parameters():
            param.grad.add_(0.01)

    return leave


BF16 = {"bf16": {"enabled": True}}
NOT_ACCUSED = {
    "a tied head writes .grad": dict(model=head_that_writes_its_gradient),
    "128 gradients in each backward": dict(model=one_layer_in_many_checkpoints, stage=1, **BF16),
    "around the reduction": dict(stage=0, adjust=before("buffered_allreduce_fallback", clamp_gradients)),
    "a scheduler prunes": dict(scheduler=pruning_scheduler, **BF16),
    "a scheduler of another optimizer": dict(scheduler=scheduler_of_a_temperature),
    "a hook that is gone by the step": dict(adjust=around_backward(halve_for_one_backward)),
    "noise after the clip": dict(stage=0, adjust=around_backward(clip_and_add_noise)),
    "a subclass of Adam": dict(optimizer=adam_that_clamps),
    "another norm": dict(adjust=clip_by_largest_element, gradient_clipping=0.01),
    "squares that underflow": dict(
        optimizer=lambda params: torch.optim.Adam(params, 1e-9, eps=1e-30), factor=lambda loss, model: loss * 1e-20
    ),
}
NOT_STOPPED = {
    "each bucket is clamped": dict(adjust=clamp_each_bucket),
    "a callback of autograd's": dict(stage=0, factor=clamp_at_end_of_backward),
    "torch's formula is replaced": dict(adjust=step_by_signs),
}


def test_the_scripts_own_code_is_no_reason_to_stop():
    def work():
        ds_gradfix.apply(audit_every=1)
        findings = {}
        for name, script in {**NOT_ACCUSED, **NOT_STOPPED}.items():
            with captured_messages() as warnings:
                train(**script)
            findings[name] = [each for each in warnings if "Audit of" in each]
        return findings

    findings = on_ranks(work, seconds=120)
    assert {name for name, found in findings.items() if found} == set(NOT_STOPPED), findings


@pytest.mark.parametrize("stage", [1, 2])
def test_gradients_of_a_wider_dtype_than_their_weights_train_as_on_stock(stage):
    def model():
        made = layers().bfloat16()
        for param in made.parameters():
            param.grad_dtype = torch.float32
        return made

    def work():
        weights = []
        for plugin in (None, {}):
            switch_plugin(plugin)
            weights.append(train(model, stage, gradient_accumulation_steps=4, **BF16))
        return weights

    stock, patched = on_ranks(work)
    assert patched == stock
