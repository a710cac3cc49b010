"""Each cause of a parameter that never learns is named, and each look-alike stays quiet."""

import sys
from collections import OrderedDict
from dataclasses import replace

import pytest
from helpers import all_warnings, build, stop_of, train, warnings_of

from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import FAMILIES
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

STAGES = ["plain", "unfused", "bf16-optimizer", "zero2-offload", "zero3"]


def long(family, **changes):
    return replace(FAMILIES[family], **{"steps": 20, "ranks": 2, **changes})


def checkpoint_stem(kind):
    def adjust(model):
        import deepspeed
        from torch.utils.checkpoint import checkpoint

        run = deepspeed.checkpointing.checkpoint if kind == "deepspeed" else checkpoint
        options = {} if kind == "deepspeed" else {"use_reentrant": True}
        stem = model.stem

        def checkpointed(x, target):
            from ds_gradfix.verify.replay.model import error

            return error(model.head(run(stem, x, **options)), target)

        model.forward = checkpointed

    return adjust


@pytest.mark.parametrize(("family", "kind"), [*((family, "torch") for family in STAGES), ("zero2", "deepspeed")])
def test_reentrant_checkpointing(family, kind):
    """The layers that this model's forward never calls stand for a vision tower or an expert that is rarely used."""
    text = stop_of(lambda: train(long(family), adjust=checkpoint_stem(kind)), "dead-parameters")
    assert "no gradient in 4 steps: stem.weight, stem.bias. The graph ends at stem (Linear)." in text
    assert "use_reentrant=False" in text


@pytest.mark.parametrize("family", ["plain", "zero3"])
def test_a_detached_output_names_the_module_at_which_the_graph_ends(family):
    def adjust(model):
        model.optional.register_forward_pre_hook(lambda module, inputs: inputs[0].detach())

    (text,) = warnings_of(long(family), adjust=adjust)
    assert "stem.weight, stem.bias, early.weight. The graph ends at early (Block). Its output is detached" in text


def train_pipeline(first_stage, interval=0):
    import deepspeed
    from deepspeed.pipe import PipelineModule

    layers = first_stage(torch.nn)
    layers += [torch.nn.Linear(4, 4) for _ in layers]
    options = dict(loss_fn=torch.nn.MSELoss(), partition_method="uniform", activation_checkpoint_interval=interval)
    options["checkpointable_layers"] = ["Embedding"]
    module = PipelineModule(layers, num_stages=2, **options)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=Case().deepspeed_config())
    for _ in range(20):
        engine.train_batch(iter([(torch.arange(4), torch.ones(4, 4))]))


def test_a_checkpointed_first_pipeline_stage():
    def first_stage(nn):
        return [nn.Embedding(4, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)]

    (text,) = all_warnings(train_pipeline, first_stage, 1, settings={"observe": True})
    assert text.startswith("Pipeline stage 0: Trainable, but no gradient in 4 steps: 0.weight")
    assert text.endswith("the plugin would stop this run.")
    assert "use_reentrant=False" in text


def test_a_detached_member_of_a_tuple_between_pipeline_layers():
    def first_stage(nn):
        class Split(nn.Module):
            def __init__(self):
                super().__init__()
                self.tokens, self.positions = nn.Embedding(4, 4), nn.Embedding(4, 4)

            def forward(self, ids):
                return self.tokens(ids), self.positions(ids).detach()

        class Join(nn.Module):
            def forward(self, pair):
                return sum(pair)

        return [Split(), Join()]

    (text,) = all_warnings(train_pipeline, first_stage)
    assert "stage 0: Trainable, but no gradient in 20 steps: 0.positions.weight. The graph ends at 0.positions" in text


@pytest.mark.parametrize("family", ["zero1", "zero2-offload"])
def test_unfrozen_after_initialize(family):
    def work():
        trainee = build(long(family, frozen=("middle",)))
        trainee.step(0)
        trainee.model.middle.requires_grad_(True)
        trainee.step(1)
        trainee.step(2)

    text = stop_of(work, "late-thaw")
    assert "Unfrozen after deepspeed.initialize(), and so never updated: middle.weight, middle.bias." in text


@pytest.mark.parametrize("family", ["plain", "zero2"])
def test_left_out_of_the_optimizer(family):
    def work():
        import deepspeed

        model = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Linear(5, 5))
        optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=FAMILIES[family].deepspeed_config())
        for _ in range(2):
            engine.backward(engine(torch.ones(1, 5, dtype=model[0].weight.dtype)).sum())
            engine.step()

    (text,) = all_warnings(work)
    assert "not in the optimizer, and so never updated: 0.weight, 0.bias." in text


def test_every_fp16_step_overflows():
    case = Case(stage=2, precision="fp16", steps=20, config={"fp16": {"enabled": True, "loss_scale": 2**30}})
    assert "each of the first 20 steps overflowed. Lower fp16's loss_scale" in warnings_of(case)[-1]


def train_with_lr(lr_at, steps=20, idle=False, groups=1):
    trainee = build(long("zero2", groups=2))
    if idle:
        sys.modules["torch.optim.sgd"].sgd = lambda *args, **kwargs: None
    for step in range(steps):
        for group in trainee.adapter.inner.param_groups[:groups]:
            group["lr"] = lr_at(step)
        trainee.step(step)


def test_a_learning_rate_of_zero_is_named_only_if_nothing_learns():
    assert all_warnings(train_with_lr, lambda step: 0.0) == []
    (text,) = all_warnings(train_with_lr, lambda step: 0.0, 20, False, 2)
    assert "no movement in 20 steps: stem.weight, stem.bias" in text and "learning rate is 0" in text


def test_an_optimizer_that_does_nothing_is_named_once_the_warm_up_is_over():
    texts = all_warnings(
        train_with_lr,
        lambda step: min(step, 24) / 240,
        30,
        True,
        settings={"audit_every": 0, "disable": ["dead-parameters"]},
    )
    without_warm_up, warmed_up = texts
    assert "no movement in 20 steps: stem.bias" in without_warm_up
    assert "in 26 steps: stem.weight, early.weight, optional.bias, middle.bias, head.weight." in warmed_up
    assert all("still the step of SGD does not change them" in text for text in texts)


def test_a_warm_up_that_has_not_got_far_is_quiet():
    assert all_warnings(train_with_lr, lambda step: step * 1e-15) == []


@pytest.mark.parametrize("case", [long("zero3", unused="always"), long("zero2", experts=2), long("pipeline")], ids=repr)
def test_healthy_runs_are_quiet(case):
    assert warnings_of(case) == []


def test_unfreezing_is_quiet_where_the_wrapper_holds_frozen_parameters(release):
    held = within(release, "<=0.19.1")  # Later releases leave them out, as ZeRO does.

    def work():
        trainee = build(long("unfused", frozen=("middle",)))
        trainee.step(0)
        before = trainee.model.middle.requires_grad_(True).weight.clone()
        trainee.step(1)
        trainee.step(2)
        assert before.equal(trainee.model.middle.weight) != held

    texts = all_warnings(work, settings={"disable": ["late-thaw"]})
    assert ["Unfrozen after" in text for text in texts] == ([] if held else [True])


@pytest.mark.parametrize("place", ["around", "inside"])
def test_no_grad_around_or_inside_a_checkpoint_is_the_scripts_choice_and_only_warns(place):
    """A vision tower is often left trainable, and has gradient checkpointing like the rest of the model."""

    def work():
        class Tower(torch.nn.Sequential):
            def forward(self, x):
                if place == "around":
                    return checkpoint(self[0], x, use_reentrant=True)
                return checkpoint(torch.no_grad()(self[0].__call__), x, use_reentrant=False)

        class Model(torch.nn.Sequential):
            def forward(self, x):
                with torch.set_grad_enabled(place == "inside"):
                    x = self[0](x)
                return self[1](x).sum()

        engine = probe.build(Case(2), Model(Tower(torch.nn.Linear(4, 4)), torch.nn.Linear(4, 4)))
        for _ in range(20):
            engine.backward(engine(torch.ones(4))), engine.step()

    from torch.utils.checkpoint import checkpoint

    (text,) = all_warnings(work)
    assert "It runs under torch.no_grad()" in text


def test_two_factors_that_start_at_zero_stop_the_run():
    def work():
        model = torch.nn.Sequential()
        for name in ("lora_A", "lora_B"):
            model.add_module(name, torch.nn.Linear(4, 4, bias=False))
            torch.nn.init.zeros_(model[-1].weight)
        engine = probe.build(Case(2), model)
        for _ in range(20):
            engine.backward(engine(torch.ones(4)).sum()), engine.step()

    assert "Initialise one of them randomly" in stop_of(work, "dead-parameters")


def test_a_run_in_which_no_weight_moves_stops():
    assert "No other weight has moved" in stop_of(
        lambda: train_with_lr(lambda step: 0.1, 20, True), "dead-parameters", audit_every=0
    )


def test_adapters_of_up_proj_and_down_proj_that_wait_for_a_reward_are_no_pair_of_factors():
    def work():
        def adapter():
            made = torch.nn.Sequential(OrderedDict(lora_A=torch.nn.Linear(4, 4), lora_B=torch.nn.Linear(4, 4)))
            for param in (made.lora_A.bias, *made.lora_B.parameters()):
                torch.nn.init.zeros_(param)
            return made

        engine = probe.build(Case(2), torch.nn.Sequential(OrderedDict(up_proj=adapter(), down_proj=adapter())))
        for _ in range(20):
            engine.backward(0 * engine(torch.ones(4)).sum()), engine.step()

    assert all_warnings(work) == []


def test_adapters_named_a_and_b_are_no_pair_of_factors():
    def work():
        lora = torch.nn.Sequential(OrderedDict(task_a=torch.nn.Linear(4, 4), task_b=torch.nn.Linear(4, 4)))
        for param in lora.parameters():
            torch.nn.init.zeros_(param)
        engine = probe.build(Case(2), torch.nn.Sequential(OrderedDict(lora_B=lora)))
        for _ in range(20):
            engine.backward(0 * engine(torch.ones(4)).sum()), engine.step()

    assert all_warnings(work) == []


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode, lambda: torch.set_grad_enabled(False)])
def test_a_backbone_that_runs_without_gradients_at_first_is_not_stopped(block):
    from torch.utils.checkpoint import checkpoint

    class Model(torch.nn.Sequential):
        def forward(self, x, step):
            with torch.enable_grad() if step > 5 else block():
                x = checkpoint(self[0], x.requires_grad_(step > 5), use_reentrant=True)
            return self[1](x.clone()).tanh().sum()

    def work():
        engine = probe.build(Case(2), Model(*(torch.nn.Linear(4, 4) for _ in range(2))))
        for step in range(8):
            engine.backward(engine(torch.ones(4), step)), engine.step()

    assert all_warnings(work) == []


def test_a_cut_beside_a_block_without_gradients_still_stops_the_run():
    from torch.utils.checkpoint import checkpoint

    class Siamese(torch.nn.Sequential):
        def forward(self, x):
            online = checkpoint(self[0], x, use_reentrant=True)
            with self.block:
                target = checkpoint(self[0], x + 1, use_reentrant=True)
            return (self[1](online) - target).square().sum()

    def work():
        model = Siamese(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        model.block = torch.no_grad()
        engine = probe.build(Case(2), model)
        for _ in range(4):
            engine.backward(engine(torch.ones(4)).tanh()), engine.step()

    assert "Pass use_reentrant=False" in stop_of(work, "dead-parameters")
