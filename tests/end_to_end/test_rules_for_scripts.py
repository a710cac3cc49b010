"""Rules 3 to 5: what a script may do without the plugin changing it or accusing it."""

import functools
import importlib
import operator
import weakref
from dataclasses import replace

import pytest
from helpers import build, on_ranks, train
from maintenance.results import CONTROLS
from rules import bits, evaluate

import ds_gradfix
from ds_gradfix.compat.hooks import points
from ds_gradfix.runtime import chains
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks, scratch_folder
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.verify.scenarios import CLIP, SCENARIOS

# Rule 3. Each patch's first scenario has that patch at work.
REPLAYED = [each for each in SCENARIOS if each.runner is None and each.can_run(installed_release())]
AT_WORK = {
    each.patch: each.case for each in reversed(REPLAYED) if not (each.case.resume_at or each.case.earlier_engine)
}


def train_with_interruptions(case, is_interrupted):
    switch_plugin({})
    trainee, folder = build(case), str(scratch_folder())
    for step in range(case.steps):
        if step == case.edit_at:
            trainee.edit_weights()
        if is_interrupted:
            trainee.engine.load_checkpoint(f"{folder}/nothing")
            trainee.engine.save_checkpoint(folder, f"before{step}")
            evaluate(trainee)
        trainee.step(step)
    return bits(trainee)


@pytest.mark.any_release
@pytest.mark.parametrize("case", [*CONTROLS.values(), *AT_WORK.values()], ids=[*CONTROLS, *AT_WORK])
@pytest.mark.slow
def test_a_save_a_load_of_nothing_and_an_evaluation_change_nothing(case):
    case = replace(case, optimizer="momentum") if case.optimizer == "sgd" else case
    plain, interrupted = (
        run_ranks(train_with_interruptions, case, each, ranks=case.ranks, reusable=True) for each in (False, True)
    )
    assert interrupted == plain


def swap_an_average_in_for_each_save(case, plugin):
    switch_plugin(plugin)
    trainee = build(case)
    for step in range(case.steps):
        trainee.step(step)
        trainee.engine.global_steps = 0  # as at the start of a new phase
        own = {name: value.clone() for name, value in trainee.model.state_dict().items()}
        trainee.model.load_state_dict({name: value / 2 for name, value in own.items()})
        trainee.engine.save_checkpoint(str(scratch_folder()))
        trainee.model.load_state_dict(own)
    return bits(trainee)


@pytest.mark.any_release
def test_weights_that_are_swapped_in_for_a_save_leave_the_master_weights_their_low_bits():
    stock, patched = (on_ranks(swap_an_average_in_for_each_save, Case(2, "bf16"), plugin) for plugin in (None, {}))
    assert patched == stock


# Rule 4.


def with_a_wrong_patch(case, name):
    """On this hook point, the patch scales whatever gradients exist. Returns the bits, and the last audit."""

    def scale(call, adapter):
        if not adapter.engine.raw.__dict__.get("lr_scheduler"):
            return call.proceed()
        masters = (each.grad for each in adapter.masters())
        own = (each.values for each in adapter.editable_gradients(False))
        for gradient in [each for each in masters if each is not None][:1] or list(own)[:1]:
            gradient.detach().mul_(1.1)
        return call.proceed()

    hooks_of = chains.hooks_of
    wrong = [points.HOOK_POINTS[name].on(scale)] if name else []

    def hooks_with_the_wrong_one(affects, run):
        return [*hooks_of(affects, run), *(wrong if affects[0].condition == "every run" else [])]

    chains.hooks_of = hooks_with_the_wrong_one
    try:
        switch_plugin({**AUDITED, "disable": "audit-stop"})
        with captured_messages():
            trainee = train(case)
    finally:
        chains.hooks_of = hooks_of
    return bits(trainee), ds_gradfix.last_audit(trainee.engine)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["plain", "unfused", "zero1", "zero2"])
def test_the_audit_never_passes_a_patch_that_is_wrong(family):
    case = replace(CONTROLS[family], clip=0, steps=2)
    right, _ = run_ranks(with_a_wrong_patch, case, None, reusable=True)[0]
    ends = {name: run_ranks(with_a_wrong_patch, case, name, reusable=True)[0] for name in points.HOOK_POINTS}
    changed = {name: record for name, (weights, record) in ends.items() if weights != right}
    assert len(changed) >= 3 and any(record.findings for record in changed.values())
    assert [name for name, record in changed.items() if "gradient" in record.passed] == []


# Rule 5.


def wrap_every_hook_point():
    """Wraps them as a profiler or a fork's monkey patch would."""
    for target in (each for point in points.HOOK_POINTS.values() for each in point.targets if each.exists()):
        *owners, name = target.path.split(".")
        owner = functools.reduce(getattr, owners, importlib.import_module(target.module))

        original = getattr(owner, name)

        def passing_on(*args, _original=original, **kwargs):
            return _original(*args, **kwargs)

        setattr(owner, name, functools.wraps(original)(passing_on))


@pytest.mark.long
@pytest.mark.any_release
@pytest.mark.parametrize("moment", ["before apply", "after apply"])
@pytest.mark.parametrize("family", ["plain", "zero2", "zero3"])
def test_a_scripts_wrapper_on_any_hook_point_changes_nothing(family, moment):
    def work(wraps):
        if wraps and moment == "before apply":
            wrap_every_hook_point()
        ds_gradfix.apply(**AUDITED)
        if wraps and moment == "after apply":
            wrap_every_hook_point()
        with captured_messages() as warnings:
            return bits(train(CONTROLS[family])), warnings

    ranks = CONTROLS[family].ranks
    assert on_ranks(work, True, ranks=ranks) == (on_ranks(work, False, ranks=ranks)[0], [])


def own_clipping(trainee):
    trainee.engine.clip_fp32_gradients = lambda: torch.nn.utils.clip_grad_value_(trainee.model.parameters(), 1e-3)


def own_clipping_function(trainee):
    module = importlib.import_module(points.ENGINE.module)
    module.clip_grad_norm_ = lambda parameters, max_norm, mpu: torch.nn.utils.clip_grad_value_(parameters, 1e-3)


def own_clipping_under_zero(trainee):
    trainee.engine.optimizer.unscale_and_clip_grads = lambda gradients, norm: [
        each.clamp_(-1e-3, 1e-3) for each in gradients
    ]


def wrapped_step(trainee):
    optimizer = trainee.engine.basic_optimizer

    @functools.wraps(step := optimizer.step)
    def halving_step(*args, **kwargs):
        step(*args, **kwargs)
        for group in optimizer.param_groups:
            torch._foreach_mul_([each.data for each in group["params"]], 0.5)

    optimizer.step = halving_step


def seldom_step(trainee):
    trainee.engine.basic_optimizer.step = lambda: None


def learning_rate_as_a_function(trainee):
    class Scheduled(torch.optim.Optimizer):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.data -= self.param_groups[0]["lr"](0) * param.grad

    trainee.engine.optimizer = Scheduled(trainee.model.parameters(), {"lr": functools.partial(operator.add, 0.1)})
    trainee.engine.lr_scheduler = None


def kernel_that_writes_the_gradient(trainee):
    def write(gradient):
        trainee.model.head.bias.grad = gradient.clone()
        return torch.zeros_like(gradient)

    trainee.model.head.bias.register_hook(write)


def copy_on_one_rank(trainee):
    if trainee.engine.global_rank == 0:
        trainee.model.head.average = torch.nn.Linear(2, 2).requires_grad_(False)


def group_that_starts_late(trainee):
    trainee.engine.lr_scheduler = None
    trainee.engine.basic_optimizer.param_groups[0]["lr"] = 0.0


REPLACEMENTS = {
    own_clipping: (0, "gradient"),
    own_clipping_function: (0, "gradient"),
    own_clipping_under_zero: (2, "gradient"),
    wrapped_step: (2, "update"),
    seldom_step: (0, "update"),
    learning_rate_as_a_function: (0, "update"),
    kernel_that_writes_the_gradient: (2, "gradient"),
    copy_on_one_rank: (0, None),
    group_that_starts_late: (2, None),
}


@pytest.mark.long
@pytest.mark.parametrize("change", REPLACEMENTS)
def test_what_the_script_has_replaced_is_not_judged(change):
    stage, unjudged = REPLACEMENTS[change]

    def work(plugin):
        switch_plugin(plugin)
        trainee, not_judged = build(Case(stage, clip=CLIP, groups=2)), set()
        change(trainee)
        with captured_messages() as warnings:
            for step in range(22):
                trainee.step(step)
                not_judged.update(ds_gradfix.last_audit(trainee.engine).not_judged if plugin else ())
            trainee.engine.save_checkpoint(str(scratch_folder()))
        return [param.tolist() for param in trainee.params.values()], warnings, not_judged - {"rate"}

    assert on_ranks(work, AUDITED) == (on_ranks(work, None)[0], [], {unjudged} - {None})


@pytest.mark.any_release
def test_torch_can_swap_the_contents_of_parameters_wherever_stock_lets_it():
    def work(plugin):
        switch_plugin(plugin)
        trainee = build(Case())
        obstacles = [weakref.getweakrefcount(param) for param in trainee.model.parameters()]
        if not any(obstacles):  # Newer releases have weak references of their own.
            torch.__future__.set_swap_module_params_on_conversion(True)
            trainee.model.double().float()
        with captured_messages() as warnings:
            trainee.step(0), trainee.step(1)
        return obstacles, bits(trainee), warnings

    assert on_ranks(work, AUDITED) == on_ranks(work, None)


def leave_a_buffer_out(model):
    model._register_state_dict_hook(lambda module, state, *rest: state.pop("queue") is None or None)


@pytest.mark.any_release
@pytest.mark.parametrize("way", ["a hook leaves a buffer out", "an average is saved beside the master weights"])
def test_a_checkpoint_that_differs_on_purpose_is_no_finding(way):
    def work():
        def adjust(model):
            model.register_buffer("queue", torch.rand(3) + len(built))
            if "hook" in way:
                leave_a_buffer_out(model)

        ds_gradfix.apply(**AUDITED)
        built, case = [], Case(2, "bf16", optimizer="adam")
        with captured_messages() as warnings:
            built.append(train(case, adjust=adjust))
            for param in built[0].model.parameters() if "average" in way else ():
                param.data.mul_(0.9)
            built[0].engine.save_checkpoint(str(scratch_folder()))
            resumed = build(case, adjust=adjust)
            resumed.engine.load_checkpoint(str(scratch_folder()), load_module_strict=False)
            record = ds_gradfix.last_audit(resumed.engine)
            resumed.step(3)
        return warnings, "resume" in record.not_judged

    assert on_ranks(work) == ([], "hook" in way)
