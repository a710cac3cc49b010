"""What a run has found, skipped and repaired reaches its dashboards at the right step, and a summary at its end."""

import csv
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import CPU, free_port, on_ranks, run_command, train
from trainer_run import config, lora_model, options, rows, scale_gradient

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.frameworks.loops import insist_on_deepspeed
from ds_gradfix.verify.harness.plugin import times_acted
from ds_gradfix.verify.harness.ranks import RanksFailed
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.scenarios import CLIP, FAMILIES
from ds_gradfix.versions import within

NAN = InjectedFault(math.nan)


@pytest.mark.long
def test_a_raw_loop_has_them_in_its_monitor_and_sums_up_once_at_its_exit(tmp_path):
    def column(job, key):
        with open(tmp_path / job / f"Train_Samples_{key}.csv") as file:
            return {int(samples) // 2: float(value) for samples, value in list(csv.reader(file))[1:]}

    launcher = f"torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()}".split()
    done = run_command(*launcher, Path(__file__).with_name("summary_script.py"), tmp_path, seconds=300, **CPU)
    assert done.returncode == 0, done.stderr
    assert column("nan", "repairs_nonfinite-skip") == {2: 1} and column("nan", "spikes") == {1: 0, 2: 0}
    assert column("edited", "audit_findings")[1] == 0 < column("edited", "audit_findings")[2]
    assert max(column("healthy", "audit_error").values()) < 1e-5 and column("healthy", "audit_passed")[2] >= 2
    edited, nan = sorted(each.partition("\n")[2] for each in done.stderr.split("[ds_gradfix] Summary of the run:")[1:])
    assert nan.startswith("  Skipped steps: 1 nonfinite.\n  Repairs that made a difference: nonfinite-skip.\n")
    assert edited.startswith("  Audit findings: weights (first in step 2)")


@pytest.mark.any_stack
def test_trainers_reporters_get_each_value_at_its_own_step():
    def work():
        import transformers

        class Board(transformers.integrations.TensorBoardCallback):
            def __init__(self):
                self.tb_writer = None

            def on_train_begin(self, *args, **kwargs): ...

            def on_log(self, args, state, control, logs=None, **kwargs):
                for key, value in logs.items():
                    charts[key].append((state.global_step, value))

        class Own(transformers.TrainerCallback):
            def on_log(self, args, state, control, logs, **kwargs):
                entries.append(set(logs))

        ds_gradfix.apply(layer_norms_every=3)
        charts, entries, model = defaultdict(list), [], lora_model()
        scale_gradient(model, {5: math.nan})
        arguments = transformers.TrainingArguments(**options(max_steps=10, logging_steps=4, deepspeed=config(0)))
        insist_on_deepspeed(arguments)
        transformers.Trainer(model, arguments, train_dataset=rows(), callbacks=[Board(), Own()]).train()
        return dict(charts), entries

    charts, entries = on_ranks(work)
    layers = [steps for key, steps in charts.items() if key.startswith("layer_")]
    assert layers and all([step for step, _ in each] == [3, 6, 9] for each in layers)
    assert charts["audit_findings"][:3] == [(1, 0), (2, 0), (3, 0)] and charts["spikes"] == [(4, 0), (8, 0)]
    assert charts["repairs/nonfinite-skip"][:2] == [(5, 1), (8, 1)]
    assert len(entries) == 3 and entries[0] == entries[1] and "loss" in entries[0]


BAD_STEPS = {
    **FAMILIES,
    "zero2-bf16": Case(stage=2, precision="bf16"),
    "zero2-fp16": Case(stage=2, precision="fp16", scale_window=100, accumulation=2, offload=True, unused="always"),
}
if within(installed_release(), ">=0.17.1,<=0.17.6"):
    del BAD_STEPS["zero1"]  # Stock's ranks hang there, as the scenario nonfinite-skip/zero1 shows.


@pytest.mark.long
@pytest.mark.any_release
@pytest.mark.parametrize("name", BAD_STEPS)
def test_a_skip_is_credited_only_if_stock_lacks_it(name):
    def stock():
        (trainee := train(case)).step(1)
        return trainee.engine.skipped_steps == 1

    def patched():
        ds_gradfix.apply(audit_every=0)
        before = times_acted((trainee := train(case)).engine)
        trainee.step(1)
        return {name for name, count in times_acted(trainee.engine).items() if count > before[name]}

    case = replace(BAD_STEPS[name], steps=1, clip=CLIP, fault=NAN)
    credited, stock_skips = on_ranks(patched, ranks=case.ranks), False
    with suppress(RanksFailed):  # Some releases crash on such a step.
        stock_skips = on_ranks(stock, ranks=case.ranks)
    assert ("nonfinite-skip" in credited) != stock_skips
    assert name != "zero2-fp16" or not credited
