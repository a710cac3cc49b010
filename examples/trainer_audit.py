"""Fine-tunes with Trainer on a DeepSpeed release that drops micro-batches: first observed, and then repaired.

examples:
  scripts/demo audit
  scripts/demo audit --model distilbert/distilgpt2
"""

from __future__ import annotations

import argparse
import logging
import sys

from trainer_lora import RANKS, half_matmul_in_fp32, make_trainer, read_text, use_release

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import run_ranks

ACCUMULATION = 4


def train(options: argparse.Namespace, observe: bool) -> tuple[list[str], ds_gradfix.AuditRecord]:
    """Runs in each rank. Returns what the audit has said, and its last record."""
    ds_gradfix.apply(observe=observe)  # This is the only difference between the two runs.
    trainer = make_trainer(options, read_text(None), ACCUMULATION)
    with captured_messages(logging.INFO) as messages, half_matmul_in_fp32():
        trainer.train()
    return [text for text in messages if text.startswith("Audit")], ds_gradfix.last_audit(trainer.model_wrapped)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a causal language model's name or folder; default: a small built-in GPT-2")
    parser.add_argument("--deepspeed", metavar="X.Y.Z", default="0.17.6", help="default: %(default)s")
    parser.set_defaults(stage=2, steps=3, clip=1.0)
    options = parser.parse_args()
    if options.deepspeed != installed_release():
        use_release(options.deepspeed)
    prepare_cpu()
    from peft import get_peft_model  # noqa: F401  (imported once here, and not again in each rank)
    from transformers import Trainer  # noqa: F401

    model = options.model or "built-in GPT-2"
    print(
        f"{model} with LoRA, DeepSpeed {options.deepspeed}, ZeRO-2, bf16, {RANKS} ranks, {ACCUMULATION} micro-batches"
    )
    for observe, title in ((True, "With observe, which repairs nothing:"), (False, "With the repairs:")):
        print(f"\n{title}", flush=True)
        messages, record = run_ranks(train, options, observe, ranks=RANKS, seconds=900)[0]
        print(*messages, sep="\n")
    return 1 if record.findings else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ds_gradfix.GradfixError as error:
        sys.exit(str(error))
