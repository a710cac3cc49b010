"""What a run has found, skipped and repaired reaches its dashboards at the right step, and a summary at its end."""

import csv
import logging
import math
from collections import defaultdict
from dataclasses import replace

import pytest
from helpers import build, on_ranks, train
from trainer_run import lora_model, options, rows, scale_gradient

import ds_gradfix
from ds_gradfix.verify.harness.plugin import captured_messages, times_acted
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.verify.replay.case import Case, InjectedFault
from ds_gradfix.verify.scenarios import CLIP, FAMILIES

NAN = InjectedFault(math.nan)


def test_a_raw_loop_has_them_in_its_monitor_and_sums_up_once_at_its_exit(tmp_path):
    def work(name, case, disable=()):
        ds_gradfix.apply(disable=disable)
        logging.getLogger("ds_gradfix").addHandler(logging.FileHandler(tmp_path / name))
        trainee = build(case)
        for step in range(case.steps):
            trainee.step(step)
            if disable and step == 0:
                trainee.model.head.weight.data.add_(1)

    def column(key):
        with open(tmp_path / "job" / f"Train_Samples_{key}.csv") as file:
            return {int(samples) // 8: float(value) for samples, value in list(csv.reader(file))[1:]}

    monitor = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}}
    run_ranks(work, "bad", Case(fault=NAN, steps=3, config=monitor))
    run_ranks(work, "healthy", Case(stage=2))
    assert column("repairs_nonfinite-skip") == {2: 1} and column("spikes") == {1: 0, 2: 0, 3: 0}
    assert column("audit_findings") == {1: 0, 3: 0} and max(column("audit_error").values()) < 1e-5
    assert min(column("audit_passed").values()) >= 2
    summary = "Summary of the run:\n  Skipped steps: 1 nonfinite.\n  Repairs that made a difference: nonfinite-skip.\n"
    text = (tmp_path / "bad").read_text()
    assert text.endswith(summary) and text.count("Summary") == 1 and "Summary" not in (tmp_path / "healthy").read_text()
    run_ranks(work, "edited", Case(stage=2, steps=2, config=monitor), ["weight-edits"])
    assert "Audit findings: weights (first in step 2)" in (tmp_path / "edited").read_text().partition("Summary")[2]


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
        arguments = transformers.TrainingArguments(**options(max_steps=10, logging_steps=4))
        with captured_messages(logging.INFO) as texts:
            transformers.Trainer(model, arguments, train_dataset=rows(), callbacks=[Board(), Own()]).train()
        return dict(charts), entries, texts[-1:]

    charts, entries, (summary,) = on_ranks(work)
    layers = [steps for key, steps in charts.items() if key.startswith("layer_")]
    assert layers and all([step for step, _ in each] == [3, 6, 9] for each in layers)
    assert charts["audit_findings"][:3] == [(1, 0), (2, 0), (3, 0)] and charts["spikes"] == [(4, 0), (8, 0)]
    assert len(entries) == 3 and entries[0] == entries[1] and "loss" in entries[0]
    assert summary.startswith("Summary of the run:\n  Skipped steps: 1 nonfinite.")


BAD_STEPS = {
    **FAMILIES,
    "zero2-bf16": Case(stage=2, precision="bf16"),
    "zero2-fp16": Case(stage=2, precision="fp16", scale_window=100, accumulation=2, offload=True, unused="always"),
}


@pytest.mark.any_release
@pytest.mark.parametrize("name", BAD_STEPS)
def test_a_skip_is_credited_only_if_stock_lacks_it(name):
    def work(with_plugin):
        if with_plugin:
            ds_gradfix.apply(audit_every=0)
        trainee = train(case)
        before = times_acted(trainee.engine) if with_plugin else {}
        try:
            trainee.step(1)
        except Exception:
            if with_plugin:
                raise
        if not with_plugin:
            return trainee.engine.skipped_steps == 1
        return {name for name, count in times_acted(trainee.engine).items() if count > before[name]}

    case = replace(BAD_STEPS[name], steps=1, clip=CLIP, fault=NAN)
    stock_skips, credited = (on_ranks(work, each, ranks=case.ranks) for each in (False, True))
    assert ("nonfinite-skip" in credited) != stock_skips
    assert name != "zero2-fp16" or not credited
