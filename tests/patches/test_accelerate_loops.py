"""accelerator.backward() steps the engine. These loops do things between that call and their optimizer.step()."""

import contextlib
import math
import time

import pytest
import torch
from helpers import on_ranks
from torch.distributed import barrier

import ds_gradfix
from ds_gradfix.runtime.status import installed_libraries
from ds_gradfix.verify.frameworks import trial
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import from_all_ranks
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case

pytestmark = pytest.mark.any_stack


@pytest.fixture(scope="module", autouse=True)
def imported_once():
    prepare_cpu()
    trial.import_libraries(FrameworkJob("accumulate"))


class Script:
    """Each backward has a gradient of norm 10."""

    def __init__(self, case, count):
        import accelerate

        from ds_gradfix.verify.frameworks import loops

        loops.start_afresh(config := case.deepspeed_config())
        plugin, model = accelerate.DeepSpeedPlugin(hf_ds_config=config), probe.make_model((4,), (4,))
        self.accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=count)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        self.engine, self.optimizer, self.scheduler = self.accelerator.prepare(model, optimizer, scheduler)

    def backward(self):
        self.accelerator.backward(self.engine([3.0, 4.0]))

    def clip(self, limit):
        return self.accelerator.clip_grad_norm_(self.engine.parameters(), limit)

    def clip_with_torch(self, limit):
        return torch.nn.utils.clip_grad_norm_(self.engine.parameters(), limit)


def run(body, case, plugin=AUDITED, count=1, in_block=False):
    """Runs four micro-batches. Returns the distance that the weights have moved, and the warnings."""
    switch_plugin(plugin)
    with captured_messages() as warnings:
        script = Script(case, count)
        for index in range(4):
            with script.accelerator.accumulate(script.engine) if in_block else contextlib.nullcontext():
                body(script, index)
    return float(probe.read(script.engine).norm()), from_all_ranks(warnings)[0]


AUTO = {"gradient_clipping": "auto"}


def test_each_step_gets_the_limit_of_its_own_call():
    def work():
        for clip in (Script.clip, Script.clip_with_torch):

            def body(script, index, clip=clip):
                script.backward(), clip(script, index + 0.5), script.optimizer.step(), script.optimizer.zero_grad()

            for case in (Case(), Case(2, config=AUTO), Case(precision="fp16", config=AUTO)):
                assert run(body, case) == (pytest.approx(8, rel=2e-3), [])
            assert run(body, Case(3, clip=2.0), in_block=True) == (pytest.approx(6), [])
            for name in ("script-clipping", "early-update"):
                _, (warning,) = run(body, Case(2), {"disable": [name]})
                assert "clip_grad_norm_ was given 0.5" in warning and name in warning

    on_ranks(work, seconds=120)


def test_after_a_clip_that_has_come_too_late_every_update_waits():
    def body(script, index):
        script.backward(), index and script.clip(0.5), script.optimizer.step()

    assert on_ranks(run, body, Case(2), {"audit_every": 0}) == (pytest.approx(10 + 10 + 0.5 + 0.5), [])


def test_one_rank_may_clip_alone():
    def logs_the_norm(script, index):
        script.backward(), probe.rank() or script.clip(1e9), script.optimizer.step()

    def clips_once(script, index):
        script.backward(), probe.rank() and index == 2 and script.clip(1e9), script.optimizer.step()

    for body in (logs_the_norm, clips_once):
        assert on_ranks(run, body, Case(2)) == (pytest.approx(40), [])


def test_a_slow_rank_does_not_undo_the_clipping():
    def body(script, index):
        script.backward(), time.sleep(0 if probe.rank() else 0.3 if index else 6), script.clip(0.5)

    assert on_ranks(run, body, Case(2)) == (pytest.approx(2), [])


def test_two_backwards_in_one_block_make_one_update():
    def body(script, index):
        script.backward(), script.backward(), script.clip(15.0), script.optimizer.step()

    assert on_ranks(lambda: run(body, Case(2, accumulation=2), count=2, in_block=True)) == (pytest.approx(30), [])


def by_hand(script, index):
    script.accelerator.sync_gradients = index % 2 == 1
    script.backward()


def reads_the_norm(script, index):
    script.backward()
    assert float(script.engine.get_global_grad_norm()) == pytest.approx(10)


def leaves_the_rest_to_deepspeed(script, index):
    """Its clip is for other back ends, and accelerate does not know its scheduler."""
    import deepspeed

    script.backward()
    if index < 0:
        script.clip(1.0), script.optimizer.step()
    group = script.engine.basic_optimizer.param_groups[0]
    group.update(lr=group["lr"] / 2, weight_decay=0.1 * index + 0.1, momentum=0.5 - 0.1 * index)
    with deepspeed.zero.GatheredParameters(list(script.engine.parameters())):
        assert script.engine.zero_optimization_stage() < 3 or script.engine.module.layers[0].weight.all()


RIGHT_ON_STOCK = [
    *((leaves_the_rest_to_deepspeed, Case(stage)) for stage in (2, 3)),
    (lambda script, index: script.backward(), Case(2)),
    (lambda script, index: (script.backward(), script.scheduler.step()), Case(2)),
    (lambda script, index: (script.backward(), script.engine.zero_grad()), Case()),
    (lambda script, index: (script.backward(), script.clip(math.inf), script.optimizer.step()), Case(2, config=AUTO)),
    (lambda script, index: (script.backward(), script.clip(1.0), script.optimizer.step()), Case(2, config=AUTO)),
    (lambda script, index: (script.backward(), script.clip_with_torch(0.3), script.optimizer.step()), Case(clip=0.3)),
    (lambda script, index: (script.backward(), script.clip_with_torch(0), script.optimizer.step()), Case()),
    (reads_the_norm, Case(2)),
    (lambda script, index: (script.backward(), script.clip_with_torch(50.0)), Case(2)),
]


@pytest.mark.long
def test_loops_that_are_right_on_stock_keep_its_bits():
    def clears_each_time(script, index):
        script.backward(), script.optimizer.step(), script.engine.zero_grad()

    def work():
        for body, case in RIGHT_ON_STOCK:
            assert run(body, case) == run(body, case, None)
        in_blocks = {"case": Case(2, accumulation=2), "count": 2, "in_block": True}
        assert run(clears_each_time, **in_blocks) == (20, [])

    on_ranks(work, seconds=120)


def test_two_counts_do_not_stop_a_loop_that_ends_its_windows_itself():
    def work():
        if installed_libraries().meets("accelerate>=1.8"):
            assert run(by_hand, Case(2), count=2) == run(by_hand, Case(2), None, count=2) == (40, [])
            return
        with pytest.raises(ds_gradfix.GradfixError, match="disable=two-counts"):  # DeepSpeed never hears of them.
            run(by_hand, Case(2), count=2)

    on_ranks(work)


def test_one_rank_may_read_the_norm_while_the_others_go_on():
    def gather(script):
        script.accelerator.gather(torch.ones(1))

    def work():
        for meet in (gather, lambda script: barrier(), lambda script: script.engine([1.0]), lambda script: None):

            def logs(script, index, meet=meet):
                script.backward()
                if script.accelerator.is_main_process:
                    assert float(script.engine.get_global_grad_norm()) == pytest.approx(10)
                meet(script), script.clip(math.inf), script.optimizer.step()

            assert run(logs, Case(3)) == (40, [])

        def gathers_before_clip(script, index):
            script.backward(), gather(script), script.clip(0.5), script.optimizer.step()

        assert run(gathers_before_clip, Case(2)) == (pytest.approx(2), [])

        def only_backward():
            (script := Script(Case(2), 1)).backward()
            return float(probe.read(script.engine).norm())

        assert only_backward() == 10

    on_ranks(work, seconds=120)


def test_loops_whose_updates_stay_early_are_stopped():
    def evaluates_first(limit):
        return lambda script, index: (script.backward(), script.engine([1.0]), script.clip(limit))

    def by_value(limit):
        def body(script, index):
            script.backward()
            torch.nn.utils.clip_grad_value_(script.engine.parameters(), limit)
            script.optimizer.step()

        return body

    def counts_by_hand(script, index):
        script.backward(), index % 2 and script.optimizer.step()

    def warms_up(script, index):
        script.backward(), index and script.optimizer.step()

    def work():
        assert run(evaluates_first(11.0), Case(2)) == run(warms_up, Case(2)) == (40, [])
        assert run(by_value(0.5), Case(clip=1.0)) == (pytest.approx(4), [])  # The largest element is then 0.4.
        with pytest.raises(ds_gradfix.GradfixError, match=r"would apply 0\.4"):
            run(by_value(0.3), Case(clip=1.0))
        for body, name in ((evaluates_first(0.5), "ignored-clipping"), (counts_by_hand, "two-counts")):
            with pytest.raises(ds_gradfix.GradfixError, match=f"disable={name}"):
                run(body, Case(2))

    on_ranks(work, seconds=120)


def test_parts_that_are_clipped_one_by_one_are_each_held_to_their_own_norm():
    def in_parts(limit):
        def body(script, index):
            script.backward()
            for layer in script.engine.module.layers:  # Their gradients have the norms 6 and 8.
                script.accelerator.clip_grad_norm_(layer.parameters(), limit)
            script.optimizer.step()

        return body

    def work():
        assert run(in_parts(9.0), Case(2)) == (40, [])
        with pytest.raises(ds_gradfix.GradfixError, match="to 7, but this step would apply 8"):
            run(in_parts(7.0), Case(2))

    on_ranks(work)
