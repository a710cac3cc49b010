"""What does not reach DeepSpeed from Trainer or accelerate is named, and nothing else is."""

import os

import pytest
import torch
from helpers import all_warnings, on_ranks, stop_of

import ds_gradfix
from ds_gradfix.runtime.status import installed_libraries
from ds_gradfix.verify.frameworks import trial
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.plugin import captured_messages, switch_plugin
from ds_gradfix.verify.harness.ranks import from_all_ranks, scratch_folder

pytestmark = pytest.mark.any_stack

LIBRARIES = installed_libraries()
AUTO = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")
WARMUP = {"scheduler": {"type": "WarmupLR", "params": AUTO}}
LINEAR_WARMUP = {"scheduler": {"type": "WarmupLR", "params": {**AUTO, "warmup_type": "linear"}}}
ADAMW = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}}


@pytest.fixture(scope="module", autouse=True)
def imported_once():
    prepare_cpu()
    trial.import_libraries(FrameworkJob())


def fit(sections=None, job=None, subclass=None, edit_rows=None, **given):
    import transformers

    from ds_gradfix.verify.frameworks import loops, workload

    job = job or FrameworkJob(accumulation=1, micro_batches=5)
    config = {**job.deepspeed_config(), **(sections or {})}
    trial.stand_in_for_cpu_adam()
    model, rows = workload.language_model(job), workload.rows(job)
    if edit_rows:
        edit_rows(rows)
    loops.start_afresh(config)
    usual = dict(use_cpu=True, per_device_train_batch_size=2, max_grad_norm=0, optim="adamw_torch", report_to=[])
    usual.update(gradient_accumulation_steps=job.accumulation, save_strategy="no", disable_tqdm=True)
    arguments = transformers.TrainingArguments(str(scratch_folder()), deepspeed=config, **{**usual, **given})
    loops.insist_on_deepspeed(arguments)
    kind = subclass(transformers.Trainer) if subclass else transformers.Trainer
    kind(model=model, args=arguments, train_dataset=rows).train()


def overriding(optimizer=None, schedule=None):
    """Like the front ends' Trainers, it builds its own only if it is asked to."""

    def subclass(base):
        class Own(base):
            def create_optimizer(self, *args):
                if optimizer and self.optimizer is None:
                    self.optimizer = optimizer(list(self.model.parameters()), self.args.learning_rate)
                return super().create_optimizer(*args)

            def create_scheduler(self, num_training_steps, optimizer=None):
                if schedule and self.lr_scheduler is None:
                    self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer or self.optimizer, schedule)
                return super().create_scheduler(num_training_steps, optimizer)

        return Own

    return subclass


@pytest.mark.long
def test_an_override_that_a_section_bypasses_stops_the_run_only_if_something_is_lost():
    adam = torch.optim.AdamW

    def two_rates(params, rate):
        return adam([{"params": params[:1], "lr": rate / 4}, {"params": params[1:]}], rate)

    def freezing(params, rate):
        params[0].requires_grad_(False)
        return adam(params, rate)

    def work():
        both = {**ADAMW, **LINEAR_WARMUP}
        ds_gradfix.apply()
        with captured_messages() as warnings:
            for subclass in (overriding(), overriding(adam, lambda step: 1.0)):
                fit(both, subclass=subclass)
            fit(subclass=overriding(two_rates, lambda step: 0.5**step))
        assert warnings == []
        for subclass, words in (
            (overriding(two_rates), "learning rate of 1.25e-05 for .*disable=trainer-optimizer"),
            (overriding(torch.optim.SGD), "its SGD is lost"),
            (overriding(freezing), "choice of the parameters"),
            (overriding(schedule=lambda step: 0.5**step), "1.25e-05 in step 3 is lost.*disable=trainer-scheduler"),
        ):
            with pytest.raises(ds_gradfix.GradfixError, match=words):
                fit(both, subclass=subclass)
        for settings, optimizer in (({"observe": True}, pytest.fail), ({}, lambda params, rate: 1 / 0)):
            switch_plugin(settings)
            with captured_messages() as warnings:
                fit(ADAMW, subclass=overriding(optimizer))
            assert "replaces Own.create_optimizer, so any settings" in from_all_ranks(warnings)[0][0]

    on_ranks(work, seconds=120)


OFFLOAD = FrameworkJob(accumulation=1, micro_batches=2, offload=True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (dict(sections=LINEAR_WARMUP, warmup_steps=3), None),
        (dict(sections=WARMUP, lr_scheduler_type="constant_with_warmup", warmup_steps=3), "lost: the linear warm-up"),
        (dict(sections=LINEAR_WARMUP, lr_scheduler_type="constant_with_warmup", warmup_steps=3), None),
        (dict(sections=ADAMW, weight_decay=0.1), "exemption from weight decay of 3 biases and norms"),
        (dict(sections=ADAMW), None),
        (dict(job=OFFLOAD, weight_decay=0.1), None),
    ],
)
def test_a_setting_of_trainers_is_named_only_if_it_is_lost(given, expected):
    warnings = all_warnings(lambda: fit(**given))
    assert [expected in text for text in warnings] == [True] if expected else warnings == [], warnings


def test_another_algorithm_for_offload_stops_the_run():
    text = stop_of(lambda: fit(job=OFFLOAD, optim="sgd"), "offload-optimizer")
    assert "replaced SGD with DeepSpeedCPUAdam, which is another algorithm" in text


def without_count(base):
    class MeanLoss(base):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return model(**inputs).loss

    return MeanLoss


@pytest.mark.parametrize("everywhere", [True, False])
def test_a_nan_loss_with_a_finite_gradient_is_named(everywhere):
    def mask(rows):
        for row in rows if everywhere or os.environ["RANK"] == "1" else ():
            row["labels"] = row["labels"] * 0 - 100

    (warning,) = all_warnings(lambda: fit(subclass=without_count, edit_rows=mask))
    where = "ranks 0, 1, while the gradient is 0" if everywhere else "rank 1, while the gradient is finite"
    assert f"In step 1 the loss is NaN or inf on {where}." in warning and "every label of a batch is masked" in warning


def test_the_audit_sees_a_stuck_learning_rate_although_deepspeed_has_dropped_an_empty_group():
    def work():
        import accelerate

        from ds_gradfix.verify.frameworks import loops, workload

        job = FrameworkJob("accumulate", accumulation=1, micro_batches=6, offload=True)
        trial.stand_in_for_cpu_adam()
        loops.start_afresh(config := job.deepspeed_config())
        accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))
        model, loader = workload.Bigrams(), torch.utils.data.DataLoader(workload.rows(job), 2)
        optimizer = torch.optim.AdamW([{"params": list(model.parameters())}, {"params": []}])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        engine, _, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
        for index, batch in enumerate(loader):
            accelerator.backward(engine(**batch))
            scheduler.step()
            if index == 3:
                engine.save_checkpoint(scratch_folder())
                torch.distributed.barrier()
                engine.load_checkpoint(str(scratch_folder()))

    (warning,) = all_warnings(work, settings={"observe": True})
    assert (
        warning.startswith("Audit of step 6: group 0 is stepped at a learning rate of") and "resume-schedule" in warning
    )
    assert all_warnings(work) == []


def two_backwards(base):
    class Twice(base):
        def training_step(self, *args):
            super().training_step(*args)
            return super().training_step(*args)

    return Twice


def test_two_updates_in_one_of_trainers_steps_are_named():
    (warning,) = all_warnings(lambda: fit(subclass=two_backwards), settings={"disable": ["early-update"]})
    assert "DeepSpeed has made 2 updates where Trainer has taken one step." in warning


def test_a_trainer_that_steps_between_its_backwards_means_both_updates():
    def stepping(base):
        class Twice(base):
            def training_step(self, *args):
                super().training_step(*args), self.optimizer.step()
                return super().training_step(*args)

        return Twice

    assert all_warnings(lambda: fit(subclass=stepping)) == []


@pytest.mark.skipif(not LIBRARIES.meets("transformers>=4.46"), reason="Trainer has no on_pre_optimizer_step yet")
def test_clipping_in_a_callback_comes_too_late():
    import transformers

    class Clip(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)

    def with_callback(base):
        return lambda *args, **kwargs: base(*args, callbacks=[Clip()], **kwargs)

    (warning,) = all_warnings(lambda: fit(subclass=with_callback), settings={"disable": ["ignored-clipping"]})
    assert "clips to 0.001 after accelerate has applied" in warning


def loop(config_count, script_count, accumulate=True, launch_count=None, steps_in_block=0):
    import contextlib

    import accelerate

    from ds_gradfix.verify.frameworks import loops, workload

    job = FrameworkJob("accumulate", stage=1, micro_batches=8)
    config = {**job.deepspeed_config(), "gradient_accumulation_steps": config_count}
    loops.start_afresh(config)
    plugin, model = accelerate.DeepSpeedPlugin(hf_ds_config=config), workload.Bigrams()
    if launch_count:
        os.environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = str(launch_count)
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=script_count)
    loader = torch.utils.data.DataLoader(workload.rows(job), 2)
    engine, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    for batch in loader:
        with accelerator.accumulate(engine) if accumulate else contextlib.nullcontext():
            for _ in range(steps_in_block or 1):
                accelerator.backward(engine(**batch))
                if steps_in_block:
                    optimizer.step()


def test_two_steps_that_the_script_takes_in_one_block_are_no_fault():
    assert all_warnings(lambda: loop(1, 1, steps_in_block=2)) == []


@pytest.mark.parametrize("given", [dict(config_count=1), dict(config_count="auto", launch_count=1)])
def test_two_counts_that_differ_would_stop_the_run(given):
    (warning,) = all_warnings(lambda: loop(script_count=4, accumulate=False, **given), settings={"observe": True})
    assert "(two-counts)" in warning and "the plugin would stop this run" in warning


@pytest.mark.parametrize("script_count", [1, 4])
def test_a_loop_without_accumulate_is_named_where_it_no_longer_accumulates(script_count):
    warnings = all_warnings(lambda: loop(4, script_count, accumulate=False), settings={"disable": ["accelerate-count"]})
    named = ["accelerate will step it after each one" in text for text in warnings]
    assert named == ([True] if LIBRARIES.meets("accelerate>=1.8") else [])


def test_leaving_the_count_to_deepspeed_is_no_fault():
    assert all_warnings(lambda: loop(4, 1)) == []
