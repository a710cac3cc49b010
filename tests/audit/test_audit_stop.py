"""A fault that two audits in a row find stops the run, if it is large and surely not the script's doing."""

import functools

import pytest
from helpers import as_a_fork, build, on_ranks, stop_of

import ds_gradfix
from ds_gradfix.audit.schedule import Schedule
from ds_gradfix.verify.harness.plugin import captured_messages, switch_plugin
from ds_gradfix.verify.replay.case import Case


def train_with(factors, steps=6, adjust=None):
    """ZeRO-2's reduction multiplies the gradient of step n by factors(n). Returns the steps that were audited."""
    trainee, audited = build(Case(stage=2)), []
    engine = trainee.engine

    def average(original, tensor, *args, **kwargs):
        return original(tensor.mul_(factors(engine.global_steps + 1)), *args, **kwargs)

    engine.optimizer.average_tensor = as_a_fork(functools.partial(average, engine.optimizer.average_tensor))
    if adjust:
        adjust(trainee)
    for step in range(steps):
        trainee.step(step)
        audited.append(ds_gradfix.last_audit(engine).step)
    return sorted(set(audited))


@pytest.mark.any_release
def test_a_fault_that_begins_late_is_confirmed_at_once_and_stops_every_rank():
    text = stop_of(lambda: train_with(lambda step: 0.88 if step > 10 else 1, steps=20), "audit-stop")
    assert text.startswith("Audit of step 17: the gradient is off by up to 12%") and "Two audits in a row" in text


def test_a_patch_that_is_disabled_and_not_needed_does_not_lift_the_stop():
    stop_of(lambda: train_with(lambda step: 0.5), "audit-stop", disable="zero3-predivide")


def test_an_exact_fault_stops_the_run():
    def plant(trainee):
        from deepspeed.runtime.zero import stage_1_and_2

        stage_1_and_2.all_gather_dp_groups = lambda **arguments: None

    text = stop_of(lambda: train_with(lambda step: 1, adjust=plant), "audit-stop")
    assert text.startswith("Audit of step 2: these parameters differ between ranks")


@pytest.mark.long
def test_other_findings_only_warn():
    def hook_one_gradient(trainee):
        trainee.model.head.bias.register_post_accumulate_grad_hook(lambda param: None)

    runs = {
        "small": ({}, lambda step: 0.92, None),
        "once": ({}, lambda step: 0.5 if step in (3, 16) else 1, None),
        "doubt": ({}, lambda step: 0.5, hook_one_gradient),
        "disabled": ({"disable": "audit-stop"}, lambda step: 0.5, None),
        "stock was asked for": ({"disable": "nonfinite-skip"}, lambda step: 0.5, None),
        "observe": ({"observe": True}, lambda step: 0.7, None),
    }

    def work():
        results = {}
        for name, (plugin, factors, adjust) in runs.items():
            switch_plugin(plugin)
            with captured_messages() as warnings:
                results[name] = train_with(factors, 19, adjust), [each for each in warnings if "Audit of" in each]
        return results

    results = on_ranks(work, seconds=120)
    assert results.pop("once")[0] == [1, 2, 3, 4, 16, 17]
    assert "Without observe, the plugin would stop this run." in results["observe"][1].pop()
    for name, (audited, warnings) in results.items():
        assert (audited, len(warnings)) == ([1, 2, 3, 16, 17], 1), (name, warnings)


@pytest.mark.parametrize(
    ("every", "due"),
    [
        (1000, [1, 2, 3, 16, 32, 64, 128, 256, 512, 1000, 2000]),
        (900, [1, 2, 3, 16, 32, 64, 128, 256, 512, 900, 1800]),
        (0, []),
    ],
)
def test_the_schedule_thins_out(every, due):
    schedule, found = Schedule(every), []
    for number in range(1, 2001):
        found += [number] if schedule.is_due else []
        schedule.note_step(number, skipped=False)
    assert found == due
