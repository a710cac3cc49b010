"""Fine-tunes with transformers' Trainer and LoRA on two CPU ranks, stock and patched, with one bad sample.

examples:
  scripts/demo --stage 3
  scripts/demo --model distilbert/distilgpt2 --deepspeed 0.15.4
"""

from __future__ import annotations

import argparse
import itertools
import math
import sys
from pathlib import Path

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.ranks import run_ranks, scratch_folder

sys.path.append(str(Path(__file__).parent.parent / "scripts"))
from maintenance.releases import use_release
from maintenance.wide_matmul import half_matmul_in_fp32

RANKS, MICRO_BATCH, TOKENS = 2, 2, 48
BAD_ROW, BAD_POSITION = 1, 20


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a causal language model's name or folder; default: a small built-in GPT-2")
    parser.add_argument("--deepspeed", metavar="X.Y.Z", default="0.15.4", help="default: %(default)s")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on; default: two pages of Python's manual")
    parser.add_argument("--stage", type=int, choices=range(4), default=2)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--nan-at", type=int, default=8, metavar="STEP", help="0 for a healthy run")
    parser.add_argument("--clip", type=float, default=0.3)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the two runs, as PNG or SVG")
    return parser.parse_args()


def read_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        return " ".join(" ".join(topics[name] for name in ("for", "while")).split())
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path}: {error}")


def load_model(name: str | None, text: str):
    """The model, and the text as its tokens."""
    import transformers

    transformers.set_seed(0)
    if name is None:
        sizes = dict(vocab_size=256, n_positions=TOKENS, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
        # LoRA leaves the output layer frozen, so it must start wide enough to tell the bytes apart.
        config = transformers.GPT2Config(**sizes, initializer_range=0.1, tie_word_embeddings=False)
        return transformers.GPT2LMHeadModel(config), list(text.encode())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text[:400_000], verbose=False)["input_ids"]
    return transformers.AutoModelForCausalLM.from_pretrained(name), tokens


def make_trainer(options: argparse.Namespace, text: str, accumulation: int = 1):
    import peft
    import torch
    import transformers

    arguments = transformers.TrainingArguments(
        output_dir=str(scratch_folder()),
        use_cpu=True,
        bf16=True,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=accumulation,
        max_steps=options.steps,
        learning_rate=2e-3 if options.model else 1e-2,
        lr_scheduler_type="constant",
        max_grad_norm=options.clip,
        optim="adamw_torch",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        deepspeed={
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 1e6, "allgather_bucket_size": 1e6},
        },
    )
    base, tokens = load_model(options.model, text)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    if len(tokens) < TOKENS * MICRO_BATCH * RANKS:
        raise ValueError(f"The text has {len(tokens)} tokens, which is less than one batch.")
    rows = torch.tensor(tokens).split(TOKENS)
    dataset = [{"input_ids": row, "labels": row} for row in rows if len(row) == TOKENS]
    return transformers.Trainer(model=model, args=arguments, train_dataset=dataset)


def plant_bad_sample(trainer, step: int) -> None:
    """Gives the last token an embedding of inf, as a bad conversion can. One sample on rank 1 then holds that token."""
    import deepspeed
    import torch

    embedding, head = trainer.model.get_input_embeddings(), trainer.model.get_output_embeddings()
    with deepspeed.zero.GatheredParameters(embedding.weight, modifier_rank=0):
        if head.weight is embedding.weight:
            head.weight = torch.nn.Parameter(embedding.weight.detach().clone(), requires_grad=False)
        embedding.weight.data[-1] = math.inf
    steps, collate = itertools.count(1), trainer.data_collator

    def collate_with_bad_sample(rows):
        batch = collate(rows)
        if next(steps) == step and torch.distributed.get_rank() == 1:
            batch["input_ids"][BAD_ROW, BAD_POSITION] = embedding.num_embeddings - 1
        return batch

    trainer.data_collator = collate_with_bad_sample


def train(options: argparse.Namespace, text: str, patched: bool) -> tuple[list[dict], bool, object]:
    """Runs in each rank. Returns Trainer's logs, whether the weights ended finite, and the plugin's incident."""
    if patched:
        ds_gradfix.apply()  # This is the only difference between the two runs.
    trainer = make_trainer(options, text)
    if options.nan_at:
        plant_bad_sample(trainer, options.nan_at)
    trainable = [param for param in trainer.model.parameters() if param.requires_grad]
    with half_matmul_in_fp32():
        trainer.train()
    assert trainer.model_wrapped.world_size == RANKS
    finite = all(getattr(param, "ds_tensor", param).isfinite().all() for param in trainable)
    incident = ds_gradfix.last_incident(trainer.model_wrapped) if patched else None
    return [entry for entry in trainer.state.log_history if "loss" in entry], finite, incident


def print_table(stock: list[dict], patched: list[dict]) -> None:
    def number(entry: dict, key: str) -> str:
        return f"{entry[key]:>10.3f}" if entry.get(key) is not None else f"{'-':>10}"

    print(f"{'':4} | {'stock':^21} | {'with ds_gradfix':^41}")
    print(f"step | {'loss':>10} {'grad_norm':>10} | {'loss':>10} {'pre-clip':>10} {'post-clip':>10} {'skipped':>8}")
    for left, right in zip(stock, patched):
        norms = f"{number(right, 'grad_norm_pre_clip')} {number(right, 'grad_norm_post_clip')}"
        print(
            f"{left['step']:4} | {number(left, 'loss')} {number(left, 'grad_norm')} "
            f"| {number(right, 'loss')} {norms} {right['skipped_steps']:8}"
        )


def plot(options: argparse.Namespace, title: str, stock: list[dict], patched: list[dict]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 3.3), layout="constrained")
    figure.suptitle(title, fontsize=10)
    loss, norm = figure.subplots(1, 2)
    lines = [
        (loss, stock, "loss", "stock", "tab:red", "--"),
        (loss, patched, "loss", "ds_gradfix", "tab:blue", "-"),
        (norm, stock, "grad_norm", "stock", "tab:red", "--"),
        (norm, patched, "grad_norm_pre_clip", "ds_gradfix, before clipping", "tab:blue", "-"),
        (norm, patched, "grad_norm_post_clip", "ds_gradfix, after clipping", "tab:green", "-"),
    ]
    for axes, logs, key, label, color, style in lines:
        steps, values = [entry["step"] for entry in logs], [entry.get(key) for entry in logs]
        axes.plot(steps, values, style, marker=".", color=color, label=label, zorder=3 if logs is stock else 2)
    for axes, name in ((loss, "logged loss"), (norm, "logged gradient norm")):
        if options.nan_at:
            axes.axvline(options.nan_at, color="gray", linestyle=":", label="one NaN gradient")
        axes.set(xlabel="step", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(fontsize=8)
    figure.savefig(options.plot, dpi=110)


def main() -> int:
    options = parse_arguments()
    text = read_text(options.text)
    if options.deepspeed != installed_release():
        use_release(options.deepspeed)
    prepare_cpu()
    from peft import get_peft_model  # noqa: F401  (imported once here, and not again in each rank)
    from transformers import Trainer  # noqa: F401

    title = f"{options.model or 'built-in GPT-2'} with LoRA, DeepSpeed {options.deepspeed}, ZeRO-{options.stage}, bf16"
    print(f"{title}, {RANKS} ranks, clip limit {options.clip}")
    if options.nan_at:
        print(
            f"In step {options.nan_at}, rank 1 gets a sample with a bad token: row {BAD_ROW}, position {BAD_POSITION}."
        )
    runs = {}
    for name in ("stock", "patched"):
        print(f"Training {name} ...", file=sys.stderr, flush=True)
        results = run_ranks(train, options, text, name == "patched", ranks=RANKS, seconds=600 + 60 * options.steps)
        runs[name] = results[0][0], all(finite for _, finite, _ in results)
    print_table(runs["stock"][0], runs["patched"][0])
    for name, (_, finite) in runs.items():
        print(f"{name} weights: {'finite' if finite else 'NaN'}")
    if incident := results[0][2]:
        print(f"What the plugin found in step {incident.step}:\n  {incident.text}")
    if options.plot:
        plot(options, title, runs["stock"][0], runs["patched"][0])
    return 0 if runs["patched"][1] else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ds_gradfix.GradfixError as error:
        sys.exit(str(error))
