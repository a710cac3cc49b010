"""One rank of a small LoRA job under transformers' Trainer."""

import math
import os

import ds_gradfix
from ds_gradfix.utils.lazy import accelerator
from ds_gradfix.verify.frameworks.loops import insist_on_deepspeed
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import scratch_folder

WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]


def config(stage=2, **more):
    zero = {"stage": stage, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000}
    batch = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    return {**batch, "zero_optimization": zero, "zero_allow_untested_optimizer": True, **more}


def options(**more):
    quiet = dict(save_strategy="no", report_to=[], disable_tqdm=True, output_dir=str(scratch_folder()))
    on_cpu = accelerator().device_name() == "cpu"
    run = dict(use_cpu=on_cpu, bf16=False, per_device_train_batch_size=2, max_steps=20, logging_steps=1)
    return {**quiet, **run, "learning_rate": 1e-2, "optim": "adamw_torch", "deepspeed": config(), **more}


def lora_model(**lora):
    import peft
    import transformers

    transformers.set_seed(0)
    sizes = dict(vocab_size=len(WORDS), n_positions=16, n_embd=8, n_layer=2, n_head=1, bos_token_id=1, eos_token_id=1)
    base = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, initializer_range=0.3, tie_word_embeddings=False)
    )
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["c_attn"], task_type="CAUSAL_LM", **lora))


def rows():
    import torch

    return [{"input_ids": ids, "labels": ids} for ids in (torch.arange(64)[:, None] + torch.arange(8)) % 14 + 2]


def scale_gradient(model, factors):
    """On rank 1, multiplies one gradient by factors[n] in the nth backward."""
    count = iter(range(1, 10**6))
    last = [param for param in model.parameters() if param.requires_grad][-1]
    last.register_hook(lambda gradient: gradient * (factors.get(next(count), 1) if os.environ["RANK"] == "1" else 1))


def finish(trainer):
    trainer.train()
    assert trainer.model_wrapped.world_size == 2
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def run_trainer(adjust=None, lora=None, **more):
    import transformers

    arguments = transformers.TrainingArguments(**options(**more))
    insist_on_deepspeed(arguments)
    model = lora_model(**lora or {})
    if adjust:
        adjust(model)
    return finish(transformers.Trainer(model=model, args=arguments, train_dataset=rows()))


def train_through_a_nan(stage):
    """The logs, and the plugin's warnings."""
    ds_gradfix.apply()
    settings = dict(deepspeed=config(stage, bf16={"enabled": True}), bf16=True, max_grad_norm=0.01)
    with captured_messages() as warnings:
        return run_trainer(lambda model: scale_gradient(model, {7: math.nan}), **settings), warnings
