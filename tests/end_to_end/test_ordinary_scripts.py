"""Scripts that are right on stock DeepSpeed. Each gives the same with the plugin, and gets no warning."""

import functools
import importlib
import math

import pytest
from helpers import build, train
from rules import bits

import ds_gradfix
from ds_gradfix.compat.hooks import points
from ds_gradfix.compat.optimizers.adapter import full_size
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils import rendezvous
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks, scratch_folder
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.scenarios import CLIP
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

SCRIPTS = {}


def script(before_apply=None):
    return lambda function: SCRIPTS.setdefault(function.__name__, (function, before_apply))


def go_on(trainee, steps=3):
    for step in range(steps):
        trainee.step(step)
    return [own_part(param).tolist() for param in trainee.params.values()]


def own_part(param):
    """Some releases leave a partition's padding uninitialised."""
    part = getattr(param, "ds_tensor", None)
    return param if part is None else part[: max(0, param.ds_numel - probe.rank() * len(part))]


def save_and_load(engine, **options):
    engine.save_checkpoint(str(scratch_folder()), "last")
    torch.distributed.barrier()
    engine.load_checkpoint(str(scratch_folder()), "last", **options)


def engine_class():
    return importlib.import_module(points.ENGINE.module).DeepSpeedEngine


# Weights, master weights and hooks.


def masters_halved_after_an_idle_write(stage):
    import deepspeed

    trainee = build(Case(stage, "bf16"))
    go_on(trainee, 1)
    # ZeRO-3's own setter fails for a size that the ranks do not divide.
    for param in (each for each in trainee.params.values() if full_size(each) % 2 == 0):
        with deepspeed.zero.GatheredParameters([param], modifier_rank=0, enabled=stage == 3), torch.no_grad():
            param.clamp_(-9, 9)
        deepspeed.utils.safe_set_full_fp32_param(param, deepspeed.utils.safe_get_full_fp32_param(param) / 2)
    return go_on(trainee)


@script()
def masters_that_are_set_under_zero2():
    return masters_halved_after_an_idle_write(2)


@script()
def noise_as_large_as_the_weights():
    torch.manual_seed(0)
    model = torch.nn.Linear(32, 32, bias=False)
    engine = probe.build(Case(2, "bf16"), model, torch.optim.SGD(model.parameters(), 1e-3))
    for _ in range(3):
        with torch.no_grad():
            model.weight += (noise := 0.075 * torch.randn_like(model.weight))
        engine.backward(engine(torch.ones(1, 32).bfloat16()).mean())
        with torch.no_grad():
            model.weight -= noise
        engine.step()
    return model.weight.tolist()


@script()
def table_of_hooks_that_is_reset():
    trainee = build(Case(2))
    trainee.model.head.weight._backward_hooks = None
    return go_on(trainee)


@script()
def module_hook_that_scales_a_gradient():
    def scale(module, *gradients):
        if (gradient := trainee.model.head.bias.grad) is not None:
            gradient.mul_(0.1)

    trainee = build(Case(1))
    trainee.model.middle.register_full_backward_hook(scale)
    return go_on(trainee)


@script()
def second_engine_on_the_model_of_a_destroyed_one():
    model = probe.make_model((4,))
    for steps in (2, 4):
        probe.train(engine := probe.build(Case(2), model), *[[1.0]] * steps)
        engine.destroy()
    return model().tolist()


@script()
def optimizer_whose_name_holds_that_of_another():
    model = probe.make_model((4,))
    optimizer = type("LambdaAdamW", (torch.optim.AdamW,), {})(model.parameters())
    probe.train(engine := probe.build(Case(2), model, optimizer), [1.0])
    return probe.read(engine).tolist()


@pytest.mark.skipif(not within(installed_release(), ">=0.18.3"), reason="stock scales the loss itself")
def test_a_loss_that_the_script_scales_for_fp16_is_not_scaled_again():
    def work(plugin):
        switch_plugin(plugin)
        engine = probe.build(Case(0, "fp16"), probe.make_model((4,)))
        scale = vars(engine.optimizer).get("loss_scale_config", engine.optimizer).cur_scale
        with captured_messages() as warnings:
            engine.backward(engine([0.25]) * scale), engine.step()
        return scale > 1, probe.read(engine).tolist(), warnings

    assert run_ranks(work, AUDITED) == run_ranks(work, None) == [(True, [-0.25] * 4, [])] * 2


def test_master_weights_that_the_script_sets_win_under_zero3():
    assert run_ranks(lambda: (ds_gradfix.apply(), masters_halved_after_an_idle_write(3))) == run_ranks(
        lambda: (ds_gradfix.apply(disable="weight-edits"), masters_halved_after_an_idle_write(3))
    )


# Buffers, and inference mode.


@script()
def scripted_module_with_a_buffer():
    def add(model):
        model.head.features = torch.jit.script(torch.nn.BatchNorm1d(3, affine=False).eval())

    return go_on(build(Case(2), adjust=add))


@script()
def mask_that_is_set_before_an_overflow():
    case = Case(2, "fp16", scale_window=100, fault=InjectedFault(math.inf, step=0))
    trainee = build(case, adjust=lambda model: model.register_buffer("ban", torch.zeros(2)))
    trainee.model.ban[0] = -math.inf
    return go_on(trainee), trainee.model.ban.tolist()


@script()
def buffers_that_are_freed_or_made_sparse():
    def add(model):
        model.register_buffer("cache", torch.zeros(1000))
        model.register_buffer("adjacency", torch.eye(3))

    trainee = build(Case(2), adjust=add)
    trainee.model.cache.untyped_storage().resize_(0)
    trainee.model.adjacency = torch.eye(3).to_sparse()
    return go_on(trainee)


@script()
def load_in_inference_mode():
    trainee = train(Case(2, steps=1), adjust=lambda model: model.register_buffer("seen", torch.zeros(2)))
    trainee.engine.save_checkpoint(str(scratch_folder()))
    with torch.inference_mode():
        trainee.engine.load_checkpoint(str(scratch_folder()), load_optimizer_states=False)
    return go_on(trainee)


# Scripts that wrap or replace DeepSpeed's code.


def add_a_side_loss_in_backward():
    original = engine_class().backward
    engine_class().backward = lambda engine, loss: original(engine, loss + engine.module.head.bias.square().sum())


@script(add_a_side_loss_in_backward)
def wrapper_that_adds_to_the_loss():
    return go_on(build(Case(1, accumulation=2)))


def turn_the_division_off():
    engine_class().backward = functools.partialmethod(engine_class().backward, scale_wrt_gas=False)


@script(turn_the_division_off)
def wrapper_that_turns_the_division_off():
    engine = probe.build(Case(1, accumulation=2), probe.make_model((4,)))
    for gradient in (1.0, 3.0):
        engine.backward(engine([gradient]) / 2)
        engine.step()
    return probe.read(engine).tolist()


@script()
def teacher_whose_config_still_says_auto():
    import deepspeed

    config = {**Case().deepspeed_config(), "gradient_clipping": "auto"}
    return probe.read(deepspeed.initialize(model=probe.make_model((4,)), config=config)[0]).tolist()


def clamp_before_clipping():
    module = importlib.import_module(points.ENGINE.module)

    @functools.wraps(original := module.clip_grad_norm_)
    def clip(parameters, **options):
        parameters = list(parameters)
        for param in parameters:
            param.grad.clamp_(-1e-3, 1e-3)
        return original(parameters, **options)

    module.clip_grad_norm_ = clip


@script(clamp_before_clipping)
def wrapper_around_the_clipping():
    return go_on(build(Case(clip=CLIP)))


@script()
def own_reason_to_skip():
    trainee = build(Case(2, "fp16", scale_window=100))
    wrapper, engine = trainee.engine.optimizer, trainee.engine
    scan = wrapper.has_overflow_partitioned_grads_serial
    wrapper.has_overflow_partitioned_grads_serial = lambda: scan() | (engine.global_steps == 2)
    return go_on(trainee), engine.skipped_steps


@script()
def noise_after_the_reduction():
    trainee = build(Case())
    reduce = trainee.engine.allreduce_gradients
    trainee.engine.allreduce_gradients = lambda: reduce() or trainee.model.head.bias.grad.add_(0.1)
    return go_on(trainee)


@script()
def state_dict_in_half_precision():
    trainee = train(Case(optimizer="adam", steps=1))
    whole = trainee.engine.module_state_dict
    trainee.engine.module_state_dict = lambda **options: {name: each.half() for name, each in whole(**options).items()}
    save_and_load(trainee.engine)
    return go_on(trainee)


# Optimizers.


def with_optimizer(make, steps=4):
    engine = probe.build(Case(), model := probe.make_model((3,), (3,)), make(model))
    probe.train(engine, *[[1.0, 2.0]] * steps)
    return probe.read(engine).tolist(), engine.skipped_steps


@script()
def optimizer_that_switches_its_own_step():
    class Switching(torch.optim.SGD):
        def step(self):
            super().step()
            self.step = lambda: None

    return with_optimizer(lambda model: Switching(model.parameters(), 1))


@script()
def optimizer_that_shares_its_dict_with_another():
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, base):
            self.__dict__ = vars(base)
            self.base = base

        def step(self):
            return self.base.step()

    return with_optimizer(lambda model: Lookahead(torch.optim.SGD(model.parameters(), 1)))


@script()
def optimizer_with_an_overflow_flag_of_its_own():
    class Guarded(torch.optim.SGD):
        overflow = property(lambda self: False)

    return with_optimizer(lambda model: Guarded(model.parameters(), 1))


@script()
def optimizer_that_is_replaced_before_a_save():
    trainee = train(Case(optimizer="adam", steps=2))
    trainee.engine.optimizer, trainee.engine.lr_scheduler = torch.optim.AdamW(trainee.model.parameters()), None
    save_and_load(trainee.engine)
    return go_on(trainee)


@script()
def layer_that_moves_to_another_group():
    trainee = build(Case(groups=2))
    first, second = trainee.engine.optimizer.param_groups
    second["params"].append(first["params"].pop())
    return go_on(trainee)


@script()
def multiplier_that_is_updated_by_hand():
    model = probe.make_model((3,), (3,))
    engine = probe.build(Case(), model, torch.optim.SGD(model.layers[0].parameters(), 1))
    for _ in range(4):
        engine.backward(engine([1.0, 2.0]))
        model.layers[1].weight.data.add_(model.layers[1].weight.grad)
        engine.step()
    return probe.read(engine).tolist()


# Ranks that act alone.


@script()
def save_in_the_middle_of_local_sgd():
    trainee = build(Case(optimizer="adam"))
    trainee.engine.enable_backward_allreduce = False
    go_on(trainee), save_and_load(trainee.engine)
    return go_on(trainee)


@script()
def load_alone_and_then_with_a_loader_that_broadcasts():
    def loader(src, dst):
        dst.load_state_dict(src)
        torch.distributed.broadcast(dst.head.bias.data, 0)

    rendezvous.PATIENCE_SECONDS = 0.5
    trainee, folder = train(Case(1, steps=1)), str(scratch_folder())
    trainee.engine.save_checkpoint(folder, "best"), trainee.engine.save_checkpoint(folder, "last")
    if trainee.engine.global_rank == 0:
        trainee.engine.load_checkpoint(folder, "best", load_optimizer_states=False)
    trainee.engine.load_checkpoint(folder, "last", custom_load_fn=loader)
    return go_on(trainee)


def run(name, plugin):
    function, before_apply = SCRIPTS[name]
    if before_apply:
        before_apply()
    switch_plugin(plugin)
    with captured_messages() as warnings:
        return function(), warnings


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_gives_what_it_gives_on_stock(name, release):
    if name == "wrapper_that_adds_to_the_loss" and within(release, ">=0.18.3,<=0.19.5"):
        pytest.skip("stock does not divide that term, so there is nothing to compare with")
    assert run_ranks(run, name, AUDITED) == run_ranks(run, name, None)


def test_a_pipelines_own_clipping_is_not_replaced(release):
    def work(plugin):
        switch_plugin(plugin)
        trainee = build(Case(pipeline=2, clip=CLIP))
        clip = importlib.import_module(points.ENGINE.module).clip_grad_norm_
        trainee.engine.clip_fp32_gradients = lambda: clip(list(trainee.params.values()), 5.0)
        go_on(trainee)
        return bits(trainee)

    if within(release, ">=0.18.3,<=0.18.4"):
        pytest.skip("stock cannot run such a pipeline")
    assert run_ranks(work, {}) == run_ranks(work, None)


def test_backward_returns_what_stock_returns():
    def work(plugin):
        switch_plugin(plugin)
        engine = probe.build(Case(2, "bf16", accumulation=2), probe.make_model((4,), value=1.0))
        returned = engine.backward(engine([1.0]).bfloat16())
        return returned.dtype, returned.item()

    assert run_ranks(work, {}) == run_ranks(work, None)


def test_a_step_of_the_scripts_own_is_not_passed_over_in_silence():
    def work():
        def step(engine, *arguments):
            engine.optimizer.step(), engine.zero_grad()
            engine.global_steps += 1

        ds_gradfix.apply()
        engine = probe.build(Case(), probe.make_model((4,)))
        engine._take_model_step = functools.partial(step, engine)
        with captured_messages() as warnings:
            probe.train(engine, *[[1.0]] * 3)
        return warnings

    (warning,), _ = run_ranks(work)
    assert "_take_model_step, so its steps are neither repaired nor checked" in warning
