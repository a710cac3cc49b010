"""get_global_grad_norm() has the type that stock gives, and the value after clipping."""

import functools
import json
import math
from dataclasses import replace

import pytest
from helpers import build, on_ranks, outcome_of
from trainer_run import scale_gradient

import ds_gradfix
from ds_gradfix.runtime.status import installed_libraries
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.harness.plugin import switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.scenarios import CLIP, FAMILIES

CASES = {
    **{name: replace(case, clip=CLIP) for name, case in FAMILIES.items()},
    "plain-pipeline": Case(pipeline=2, accumulation=2, clip=CLIP),
    "plain-unclipped": Case(),
    "zero2-first-step-nan": Case(stage=2, clip=CLIP, fault=InjectedFault(math.nan, step=0), steps=1),
    "zero3-first-step-nan": Case(stage=3, clip=CLIP, fault=InjectedFault(math.nan, step=0), steps=1),
    "zero2-overflow": Case(stage=2, precision="fp16", scale_window=100, fault=InjectedFault(math.inf, step=0)),
}


def kinds_and_values(case, plugin):
    switch_plugin(plugin)
    trainee, seen = build(case), []
    for step in range(case.steps):
        trainee.step(step)
        norm = trainee.engine.get_global_grad_norm()
        kind = (type(norm), norm.dtype, norm.device, norm.shape) if torch.is_tensor(norm) else float
        seen.append(kind)
        if plugin is not None:
            assert kind is not float or type(norm) is float
            assert float(norm) == pytest.approx(ds_gradfix.last_step(trainee.engine).grad_norm_post_clip, rel=1e-6)
    return seen


@pytest.mark.long
@pytest.mark.any_release
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_is_a_tensor_where_stocks_is_and_a_float_elsewhere(case, release, assert_right):
    def kinds(plugin):
        return run_ranks(kinds_and_values, case, plugin, ranks=case.ranks, reusable=True)[0]

    if case.pipeline and not case.stage and release in ("0.18.3", "0.18.4"):  # stock cannot run such a pipeline
        assert_right(outcome_of(kinds, {}), lambda: outcome_of(kinds, None), is_listed=True)
    stock, patched = kinds(None), kinds({})
    assert patched == stock


@pytest.mark.any_stack
def test_trainers_logs_are_valid_json():
    def work():
        from ds_gradfix.verify.frameworks import loops, workload

        ds_gradfix.apply()
        scale_gradient(model := workload.language_model(job), {2: math.nan})
        return loops.train(job, job.deepspeed_config(), model).owner.state.log_history[:-1]

    job = FrameworkJob(accumulation=1, micro_batches=3, clip=1.0)
    logs = json.loads(json.dumps(on_ranks(work, seconds=120), allow_nan=False))
    assert [type(entry["grad_norm"]) for entry in logs] == [float, type(None), float]


@pytest.mark.any_stack
@pytest.mark.skipif(installed_libraries().meets("transformers<4.39"), reason="Trainer refuses fp16 on the CPU")
def test_a_callback_finds_every_key_after_an_fp16_overflow():
    def work():
        import transformers

        from ds_gradfix.verify.frameworks import loops, workload

        ds_gradfix.apply()
        transformers.ProgressCallback.on_log = transformers.PrinterCallback.on_log = note
        arguments = transformers.TrainingArguments
        arguments.__init__ = functools.partialmethod(arguments.__init__, fp16=True)
        scale_gradient(model := workload.language_model(job), {2: math.inf})
        loops.train(job, {**job.deepspeed_config(), "fp16": {"enabled": True, "initial_scale_power": 4}}, model)
        return norms

    def note(callback, *arguments, logs, **others):
        if "loss" in logs:
            norms.append((math.isfinite(logs["grad_norm"]), sorted(logs)))

    job, norms = FrameworkJob(accumulation=1, micro_batches=3, clip=1.0), []
    finite, keys = zip(*on_ranks(work, seconds=120))
    assert finite == (True, False, True) and keys[0] == keys[1] == keys[2]
