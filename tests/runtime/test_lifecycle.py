"""apply() and unapply(), in every order and beside other people's wrappers."""

import functools
import gc
import importlib
import itertools
import logging
import math
import operator
import pickle
import weakref

import pytest
import wrapt
from helpers import build, on_ranks, train

import ds_gradfix
from ds_gradfix.compat.hooks.points import HOOK_POINTS
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.versions import within

pytestmark = pytest.mark.any_release

NAN_STEP = Case(fault=InjectedFault(math.nan, step=0, rank=0), steps=1)


def point_functions():
    targets = [target for point in HOOK_POINTS.values() for target in point.targets if target.exists()]
    return [operator.attrgetter(target.path)(importlib.import_module(target.module)) for target in targets]


def test_unapply_restores_every_method_and_repeating_either_is_harmless():
    def work():
        stock = point_functions()
        ds_gradfix.unapply()
        ds_gradfix.apply(strict=True, disable="early-update")  # That patch has its own hook on a gather.
        idle = sum(map(operator.is_, stock, point_functions()))
        assert idle == sum(
            target.exists() for point in HOOK_POINTS.values() if point.on_demand for target in point.targets
        )
        ds_gradfix.apply(enable="offload-accumulation", disable="routed-experts,early-update")
        build(Case(stage=2, offload=True))
        patched = point_functions()
        # This patch needs one. The script's calls take four zero_grad, two clipping functions, two methods of the
        # optimizer's state, and ZeRO's epilogue.
        assert sum(map(operator.is_, stock, patched)) == idle - 10
        ds_gradfix.apply()
        assert point_functions() == patched
        assert ds_gradfix.status().settings.strict
        ds_gradfix.unapply()
        ds_gradfix.unapply()
        return point_functions() == stock and not ds_gradfix.status().applied

    assert on_ranks(work, ranks=1)


def plain_wrapper(engine_class, calls):
    original = engine_class._take_model_step
    engine_class._take_model_step = lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs)


def wrapt_wrapper(engine_class, calls):
    def note(wrapped, instance, args, kwargs):
        calls.append(instance.global_steps + 1)
        return wrapped(*args, **kwargs)

    wrapt.wrap_function_wrapper(engine_class, "_take_model_step", note)


@pytest.mark.parametrize("wrapper", [plain_wrapper, wrapt_wrapper])
def test_every_order_beside_another_wrapper(wrapper):
    def work(order):
        from deepspeed import DeepSpeedEngine

        calls = []
        actions = {"wrap": functools.partial(wrapper, DeepSpeedEngine, calls), "on": ds_gradfix.apply}
        for name in order:
            actions.get(name, ds_gradfix.unapply)()
        engine = train(NAN_STEP).engine
        return calls, engine.skipped_steps, ds_gradfix.status(engine).patches["nonfinite-skip"].times_acted

    for switches in (["on"], ["on", "off"], ["on", "off", "on"]):
        for position in range(len(switches) + 1):
            order = [*switches[:position], "wrap", *switches[position:]]
            skips = int(switches[-1] == "on")
            assert on_ranks(work, order, ranks=1) == ([1], skips, skips), order


def test_an_engine_built_earlier_may_stay_stock_with_one_warning():
    def work():
        trainee = build(NAN_STEP)
        ds_gradfix.apply(disable=["late-apply"])
        with captured_messages() as warnings:
            trainee.step(0)
            trainee.step(1)
        with pytest.raises(ds_gradfix.GradfixError, match=r"before deepspeed\.initialize"):
            ds_gradfix.last_step(trainee.engine)
        return trainee.engine.skipped_steps, warnings

    skips, (warning,) = on_ranks(work)
    assert skips == 0 and "built before" in warning


def test_an_engine_goes_on_training_when_unapplied_after_a_skip():
    def work():
        ds_gradfix.apply()
        trainee = train(Case(stage=2, precision="bf16", fault=NAN_STEP.fault, steps=1))
        ds_gradfix.unapply()
        trainee.step(1)
        return trainee.engine.skipped_steps, trainee.engine.was_step_applied()

    assert on_ranks(work) == (1, True)


def test_an_install_that_fails_half_way_leaves_deepspeed_stock():
    def work():
        from deepspeed import DeepSpeedEngine
        from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

        del DeepSpeedZeroOptimizer_Stage3._get_norm_groups  # A later release might lack it.
        stock = point_functions()
        with captured_messages() as warnings:
            ds_gradfix.apply()
        assert point_functions() == stock and "_get_norm_groups" in warnings[0]
        assert {patch.state for patch in ds_gradfix.status().patches.values()} == {"unsupported"}
        with pytest.raises(ds_gradfix.GradfixError, match="could not be patched"):
            ds_gradfix.apply(strict=True)
        ds_gradfix.unapply()
        return DeepSpeedEngine.__init__ is stock[0]

    assert on_ranks(work, ranks=1)


@pytest.mark.parametrize(("version", "expected"), [("0.12.2", "too old"), ("0.99.0", "has not been tested")])
def test_an_unknown_release_is_named(version, expected):
    def work():
        importlib.import_module("deepspeed").__version__ = version
        with captured_messages() as warnings:
            ds_gradfix.apply()
            return train(NAN_STEP).engine.skipped_steps, warnings

    skips, (warning, *_) = on_ranks(work)
    assert expected in warning and version in warning
    assert skips == (version != "0.12.2")


def test_an_optimizer_that_is_not_covered_is_named_and_strict_refuses_it():
    def work():
        from deepspeed.runtime import engine

        engine.DeepSpeedZeroOptimizer = type("ForkOptimizer", (engine.DeepSpeedZeroOptimizer,), {})
        ds_gradfix.apply()
        with captured_messages() as warnings:
            states = {patch.state for patch in ds_gradfix.status(train(Case(stage=2)).engine).patches.values()}
        ds_gradfix.apply(strict=True)
        with pytest.raises(ds_gradfix.GradfixError, match="ForkOptimizer is not covered"):
            build(Case(stage=2))
        return warnings, states

    (warning,), states = on_ranks(work)
    assert "ForkOptimizer is not covered" in warning and states == {"unsupported"}


def test_an_engine_without_an_optimizer_is_left_alone_quietly():
    def work():
        import deepspeed
        import torch

        ds_gradfix.apply(strict=True)
        with captured_messages(logging.INFO) as texts:
            for case in (Case(), Case(stage=3), Case(precision="bf16")):
                deepspeed.initialize(model=torch.nn.Linear(3, 3), config=case.deepspeed_config())
        return texts

    assert on_ranks(work) == []


def test_a_pickled_optimizer_holds_nothing_of_the_plugin():
    def work():
        ds_gradfix.apply()
        cases = itertools.product((0, 2), ("fp32", "fp16"))
        trainees = [train(Case(stage=stage, precision=precision, steps=1)) for stage, precision in cases]
        return [pickle.dumps(trainee.engine.optimizer.state_dict()) for trainee in trainees]

    assert not any(b"gradfix" in content for content in on_ranks(work))


@pytest.mark.parametrize(
    "case", [Case(), Case(precision="fp16", scale_window=1), Case(stage=2), Case(stage=3)], ids=repr
)
def test_a_destroyed_engine_is_freed(case, release):
    def work(patched):
        if patched:
            ds_gradfix.apply()
        engine = train(case).engine
        reference = weakref.ref(engine)
        engine.destroy()
        del engine
        build(Case())  # DeepSpeed's debug tables hold on to the latest model.
        gc.collect()
        return reference() is None

    # Stock ZeRO-3 of some older releases holds on to the engine itself.
    assert on_ranks(work, True) or (case.stage == 3 and within(release, "<0.20") and not on_ranks(work, False))
