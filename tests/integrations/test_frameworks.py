"""The plugin works on two ranks under the real Trainer, TRL, accelerate and Lightning."""

import copy
import importlib.metadata
import json
import logging
import math
import sys

import pytest
from helpers import ROOT, run_command, stop_of
from trainer_run import WORDS, config, finish, lora_model, options, rows, run_trainer, scale_gradient, tokenizer

import ds_gradfix
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks
from ds_gradfix.versions import within


@pytest.fixture(scope="module", autouse=True)
def imported_once():
    """Each forked rank would otherwise spend seconds on these imports."""
    prepare_cpu()
    from lightning import Trainer  # noqa: F401
    from peft import get_peft_model  # noqa: F401
    from transformers import GPT2LMHeadModel, LlamaForCausalLM, MixtralForCausalLM  # noqa: F401
    from trl import GRPOTrainer, SFTTrainer  # noqa: F401


def patched(work, *args, audited=True):
    """Returns rank 0's result, start-up block and later messages. The audit's all-clear is checked and left out."""

    def watched():
        ds_gradfix.apply()
        with captured_messages(logging.INFO) as texts:
            return work(*args), texts

    (result, (block, *messages)), (_, elsewhere) = run_ranks(watched, seconds=120)
    clear = [text for text in messages if text.startswith("Audit of the first 3 updates: no fault found.")]
    assert elsewhere == [] and ["Passed: gradient, update" in text for text in clear] == ([True] if audited else []), (
        clear
    )
    return result, block, [text for text in messages if text not in clear]


@pytest.mark.parametrize("stage", [2, 3])
def test_trainer_with_lora_and_a_warm_up_is_quiet(stage):
    logs, block, messages = patched(lambda: run_trainer(deepspeed=config(stage), warmup_steps=4, max_grad_norm=0.01))
    assert messages == [] and block.endswith("clip limit: 0.01, from Trainer's max_grad_norm")
    assert all(
        entry["grad_norm"] == entry["grad_norm_post_clip"] <= 0.01 < entry["grad_norm_pre_clip"] for entry in logs
    )


@pytest.mark.parametrize(
    ("asked", "keys", "expected"),
    [
        (0.0, {}, "none, from Trainer's max_grad_norm"),
        (0.5, {"gradient_clipping": "auto"}, "0.5, from Trainer's max_grad_norm"),
        (0.5, {"gradient_clipping": 0.5}, "0.5, from gradient_clipping in the DeepSpeed config"),
    ],
)
def test_the_source_of_trainers_clip_limit(asked, keys, expected):
    given = {"deepspeed": config(**keys), "max_grad_norm": asked, "max_steps": 1}
    _, block, messages = patched(lambda: run_trainer(**given), audited=False)
    assert block.endswith(expected) and messages == []


@pytest.mark.parametrize(("searches", "copied"), [(False, copy.copy), (True, copy.deepcopy)])
def test_a_clip_limit_that_is_set_after_the_arguments_are_built_holds(searches, copied):
    def work():
        import transformers

        arguments = copied(transformers.TrainingArguments(**options(max_steps=1, auto_find_batch_size=searches)))
        arguments.max_grad_norm = 0.0
        return finish(transformers.Trainer(lora_model(), arguments, train_dataset=rows()))

    _, block, messages = patched(work, audited=False)
    assert block.endswith("none, from Trainer's max_grad_norm") and messages == []


def test_a_skip_and_a_spike_inside_a_logging_window_show():
    def work():
        return run_trainer(lambda model: scale_gradient(model, {6: 1e4, 7: math.nan}), logging_steps=4, max_steps=12)

    logs, _, (warning,) = patched(work)
    assert [entry["skipped_steps"] for entry in logs] == [0, 1, 1] and "Step 7 was skipped" in warning
    assert [entry["grad_norm_pre_clip_max"] > 50 for entry in logs] == [False, True, False]
    assert logs[1]["grad_norm_pre_clip"] < 50
    assert logs[2]["learning_rate"] == pytest.approx(1e-2 * (12 - 10) / 12)  # The skip has held the scheduler.


def test_the_logs_of_a_skipped_step_are_valid_json():
    def work():
        import transformers

        class Reporter(transformers.TrainerCallback):
            def on_log(self, args, state, control, logs, **kwargs):
                reported.append(dict(logs))

        reported, model = [], lora_model()
        scale_gradient(model, {2: math.nan})
        arguments = transformers.TrainingArguments(**options(max_steps=4))
        return finish(transformers.Trainer(model, arguments, train_dataset=rows(), callbacks=[Reporter()])), reported

    (history, reported), _, _ = patched(work)
    json.dumps([history, reported], allow_nan=False)
    norms = ("grad_norm", "grad_norm_pre_clip", "grad_norm_post_clip")
    assert [history[1][key] for key in norms] == [None] * 3 and history[1]["skipped_steps"] == 1
    assert not {*norms} & {*reported[1]} and all(reported[2][key] > 0 for key in norms)


def test_lora_under_reentrant_checkpointing():
    def adjust(model):
        model.gradient_checkpointing_enable({"use_reentrant": True})
        model.get_input_embeddings()._forward_hooks.clear()  # Newer transformers make the input need a gradient.

    text = stop_of(lambda: run_trainer(adjust, {"modules_to_save": ["lm_head"]}), "dead-parameters")
    # This is the outermost module whose hooks run inside the checkpoint.
    cut = "h.* (GPT2Block)" if within(importlib.metadata.version("transformers"), "<5") else "h.*.attn (GPT2Attention)"
    assert "h.*.attn.c_attn.lora_A.default.weight (2)" in text and f"{cut} (2)" in text
    assert "use_reentrant=False" in text


def test_a_merged_adapter():
    _, _, (text,) = patched(run_trainer, lambda model: model.merge_adapter(), {"modules_to_save": ["lm_head"]})
    assert "lora_B.default.weight (2). Their adapter is merged" in text


def test_lora_with_both_factors_at_zero():
    def adjust(model):
        for name, param in model.named_parameters():
            param.data *= "lora_A" not in name

    text = stop_of(lambda: run_trainer(adjust), "dead-parameters")
    assert "lora_A.default.weight (2)" in text and "They start at zero" in text


def test_trl_sft():
    def work():
        import datasets
        import trl

        arguments = trl.SFTConfig(**options(gradient_accumulation_steps=2, max_length=16))
        data = datasets.Dataset.from_dict({"text": [" ".join(WORDS[2 + n % 7 :][:7]) for n in range(64)]})
        model = lora_model()
        scale_gradient(model, {5: math.nan})
        return finish(trl.SFTTrainer(model=model, args=arguments, train_dataset=data, processing_class=tokenizer()))

    logs, _, (warning,) = patched(work)
    assert "Step 3 was skipped" in warning and "h.1.attn.c_attn.lora_B" in warning
    assert logs[-1]["skipped_steps"] == 1 and 0 < logs[-1]["loss"] < logs[0]["loss"]


@pytest.mark.long
@pytest.mark.parametrize("equal_rewards", [True, False])
def test_trl_grpo(equal_rewards):
    def reward(completions, **_):
        return [1.0 if equal_rewards else float(sum(map(ord, text)) % 7) for text in completions]

    def work():
        import datasets
        import trl

        arguments = trl.GRPOConfig(**options(num_generations=2, max_completion_length=3))
        data = datasets.Dataset.from_dict({"prompt": ["a b"] * 64})
        return finish(
            trl.GRPOTrainer(lora_model(), reward, arguments, train_dataset=data, processing_class=tokenizer())
        )

    logs, _, messages = patched(work)
    assert messages == [] and logs[-1]["skipped_steps"] == 0
    assert all(entry["grad_norm_pre_clip"] == 0 for entry in logs) == equal_rewards


def test_a_raw_accelerate_loop():
    def work():
        import accelerate
        import torch

        accelerate.PartialState(cpu=True)
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config(gradient_clipping="auto"))
        accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
        model = lora_model()
        scale_gradient(model, {2: math.nan})
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        engine, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(rows()[:12], 2))
        skips = []
        for batch in loader:
            accelerator.backward(engine(**batch).loss)
            accelerator.clip_grad_norm_(engine.parameters(), 0.1)
            optimizer.step()
            skips.append(accelerator.optimizer_step_was_skipped)
        return skips, engine.world_size, ds_gradfix.last_step(engine).clip_limit

    result, _, (skipped,) = patched(work, audited=False)
    assert result == ([False, True, False], 2, 0.1) and "Step 2 was skipped" in skipped


def test_lightning():
    from lightning_run import train_with_lightning

    (skipped, finite, logged), block, (warning,) = patched(train_with_lightning)
    assert (skipped, finite) == (1, True) and "clip limit: 0.5" in block and "layer.weight" in warning
    assert [row["step"] for row in logged if row["audit_findings"]][:2] == ["0", "2"]  # The skipped step has no audit.
    logged = [row for row in logged if row["skipped_steps"]]
    assert [(row["step"], float(row["skipped_steps"])) for row in logged] == [("1", 1), ("3", 1)]
    assert [row["epoch"] for row in logged] == ["0", "0"]
    assert logged[0]["grad_norm_pre_clip"] == "" and float(logged[0]["grad_norm_pre_clip_max"]) > 0.5
    assert float(logged[1]["grad_norm_pre_clip"]) > 0.5 == pytest.approx(float(logged[1]["grad_norm_post_clip"]), 1e-4)


@pytest.mark.long
def test_the_demo_shows_stock_ruined_and_the_patched_run_learning():
    done = run_command(
        sys.executable, ROOT / "examples" / "trainer_lora.py", "--steps", "16", "--nan-at", "3", seconds=600
    )
    assert done.returncode == 0, done.stderr
    table = [line.replace("|", "").split() for line in done.stdout.splitlines() if line[:4].strip().isdigit()]
    stock_loss, patched_loss = ([float(row[column]) for row in table] for column in (1, 3))
    assert stock_loss[:3] == patched_loss[:3] and set(stock_loss[3:]) == {0}
    assert 0 < patched_loss[-1] < patched_loss[3] and table[-1][-1] == "1"
    assert "It repeats on rank 1, in micro-batch 1, row 1, from token position 20." in done.stdout
    assert "stock weights: NaN\npatched weights: finite" in done.stdout


@pytest.mark.long
def test_the_demos_second_act_catches_dropped_micro_batches_and_proves_the_repair():
    done = run_command(sys.executable, ROOT / "examples" / "trainer_audit.py", seconds=600)
    assert done.returncode == 0, done.stderr
    observed, repaired = done.stdout.split("With the repairs:")
    assert "Micro-batches 1, 2 and 3 of 4 did not count." in observed and "zero2-accumulation" in observed
    assert "no fault found" in repaired and "Passed: gradient, update, weights" in repaired


@pytest.mark.parametrize(("stage", "ranks"), [(0, 2), (2, 4)])
@pytest.mark.parametrize("split", ["tensor_parallel", "expert_parallel"])
def test_a_model_that_deepspeed_splits_by_itself(split, stage, ranks):
    """AutoTP and AutoEP bring process groups and parameter marks of their own."""

    def work():
        import deepspeed
        import torch
        import transformers

        def loss(model, replica):
            ids = torch.randint(32, (2, 8), generator=torch.Generator().manual_seed(replica))
            return model(input_ids=ids, labels=ids).loss

        torch.manual_seed(0)
        sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, use_cache=False)
        sizes.update(num_attention_heads=4, num_key_value_heads=4)
        if split == "tensor_parallel":
            model, sharing, section = (
                transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)),
                2,
                {"autotp_size": 2},
            )
        else:
            model, sharing = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)), 1
            section = {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}
        torch.stack([loss(model, replica) for replica in range(ranks // sharing)]).mean().backward()
        plain = float(torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf))
        model.zero_grad()

        ds_gradfix.apply()
        keys = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1, "bf16": {"enabled": True}}
        keys["optimizer"] = {"type": "AdamW", "params": {"torch_adam": True}}
        records, rank = [], torch.distributed.get_rank()
        with captured_messages() as warnings:
            engine, *_ = deepspeed.initialize(model=model, config=config(stage, **keys, **{split: section}))
            model.model.norm.weight.register_hook(lambda g: g * math.nan if (len(records), rank) == (1, 1) else g)
            for _ in range(3):
                engine.backward(loss(engine, rank // sharing))
                engine.step()
                records.append(ds_gradfix.last_step(engine))
        return plain, records, [text for text in warnings if "Step 2 was skipped" not in text]

    for plain, records, warnings in run_ranks(work, ranks=ranks, seconds=120):
        assert records[0].grad_norm_pre_clip == pytest.approx(plain, rel=0.02)
        assert [record.skipped for record in records] == [False, True, False] and warnings == []


def test_lightnings_clip_gradients_sets_the_limit():
    from lightning_run import train_with_lightning

    (_, _, logged), _ = run_ranks(lambda: train_with_lightning(own_limit=0.25), seconds=120)
    assert float(logged[-1]["grad_norm_post_clip"]) == pytest.approx(0.25)
