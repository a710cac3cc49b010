"""Trains a small GPT-2 on the bytes of Python's manual, with some corrupted batches: skip_spikes beside clipping alone.

examples:
  python benchmarks/spikes.py
  python benchmarks/spikes.py --seeds 1 --factors 3 --journals runs
"""

from __future__ import annotations

import argparse
import logging
import random
import statistics
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import ds_gradfix
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.ranks import run_ranks

ROWS, LENGTH, WARM_UP = 4, 64, 30
CORRUPTIONS = ("padding", "noise", "none")  # Rank 1's batch is filled with a byte that the text lacks, or random ones.


class SpikeResult(NamedTuple):
    held_out_loss: float
    corrupted: int
    corrupted_skipped: int
    clean_skipped: int


def batch_of(text: Any, rows: int, generator: Any) -> Any:
    starts = torch.randint(len(text) - LENGTH, (rows,), generator=generator)
    return torch.stack([text[start : start + LENGTH] for start in starts])


def train(options: argparse.Namespace, corruption: str, factor: float, seed: int) -> SpikeResult:
    import deepspeed
    import transformers

    journal = options.journals and f"{options.journals}/{corruption}-{factor:g}-{seed}"
    ds_gradfix.apply(skip_spikes=factor, journal=journal, layer_norms_every=int(bool(journal)))
    logging.getLogger("ds_gradfix").setLevel(logging.ERROR)
    text = torch.tensor(list(" ".join(" ".join(dict.fromkeys(topics.values())).split()).encode()))
    training, held_out = text.split(len(text) * 9 // 10)
    torch.manual_seed(seed)
    sizes = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 64, "n_layer": 3, "n_head": 4}
    plain = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **plain))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, WARM_UP, options.steps)
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_clipping": options.clip,
        "steps_per_print": 10**9,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1e6, "allgather_bucket_size": 1e6},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config)
    rank, skipped = torch.distributed.get_rank(), set()
    data, damage = (torch.Generator().manual_seed(100 * seed + offset) for offset in (rank, 50))
    count = 0 if corruption == "none" else options.steps // 25
    corrupted = set(random.Random(seed).sample(range(WARM_UP, options.steps), count))
    for step in range(options.steps):
        ids = batch_of(training, ROWS, data)
        if step in corrupted and rank == 1:
            ids = torch.randint(256, ids.shape, generator=damage) if corruption == "noise" else torch.zeros_like(ids)
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
        if ds_gradfix.last_step(engine).skipped:
            skipped.add(step)
    with torch.no_grad():
        ids = batch_of(held_out, 256, torch.Generator().manual_seed(0))
        loss = model.eval()(input_ids=ids, labels=ids).loss.item()
    return SpikeResult(loss, len(corrupted), len(skipped & corrupted), len(skipped - corrupted))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--clip", type=float, default=1.0)
    parser.add_argument("--factors", type=float, nargs="+", default=[0, 3, 10], help="of skip_spikes")
    parser.add_argument("--corruptions", nargs="+", choices=CORRUPTIONS, default=CORRUPTIONS)
    parser.add_argument("--journals", metavar="DIR", help="keep each run's journal in there")
    options = parser.parse_args()
    print(f"DeepSpeed {installed_release()}, ZeRO-2, fp32, 2 ranks, {options.steps} steps, clip {options.clip:g}")
    for corruption in options.corruptions:
        for factor in options.factors:
            runs = [run_ranks(train, options, corruption, factor, it, seconds=1800)[0] for it in range(options.seeds)]
            losses, corrupted, caught, clean = zip(*runs)
            print(
                f"{corruption:8} skip_spikes={factor:<3g} held-out loss {statistics.mean(losses):.3f} "
                f"({', '.join(f'{loss:.3f}' for loss in losses)}); "
                f"skipped {sum(caught)} of {sum(corrupted)} corrupted steps, and {sum(clean)} clean ones",
                flush=True,
            )


if __name__ == "__main__":
    main()
