"""Compares uncompressed Adam with stock and patched 1-bit Adam, on two CPU ranks. Exits with 1 if the rule fails.

    python benchmarks/onebit_convergence.py [--deepspeed X.Y.Z]

The rule: where stock diverges, each seed's final loss is at most 10% above that of uncompressed Adam. Elsewhere the
mean is no worse than stock's, give or take 1%.
"""

from __future__ import annotations

import argparse
import math
import statistics
import sys
from typing import NamedTuple

from shared import print_table, use_release

from ds_gradfix.patches import onebit_variance
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.plugin import switch_plugin
from ds_gradfix.verify.harness.ranks import run_ranks

STEPS = 200
DEAD_AFTER = 10  # skipped steps in a row


class Setting(NamedTuple):
    name: str
    model: str
    rare: bool
    freeze_step: int


SETTINGS = (
    Setting("classifier, rare tokens", "Classifier", True, 5),
    Setting("classifier, rare tokens", "Classifier", True, 60),
    Setting("classifier, no rare token", "Classifier", False, 20),
    Setting("transformer, words", "Transformer", True, 20),
    Setting("transformer, characters", "Transformer", False, 100),
)
RECIPES = {"Classifier": (1e-2, 32, 2048), "Transformer": (3e-3, 8, 256)}  # learning rate, batch, held-out batch


def train(setting: Setting, seed: int, variant: str, floor: float, earliest_freeze: int) -> float:
    """The final loss on held-out data, or NaN for a run that has died."""
    import deepspeed
    import onebit_tasks
    import torch

    from ds_gradfix.verify.harness import cupy_stand_in

    cupy_stand_in.install()
    onebit_variance.FLOOR, onebit_variance.EARLIEST_FREEZE = floor, earliest_freeze
    switch_plugin({} if variant == "patched" else None)
    torch.manual_seed(seed)
    task = getattr(onebit_tasks, setting.model)(setting.rare)
    lr, batch, held_out = RECIPES[setting.model]
    freeze_step = 10 * STEPS if variant == "uncompressed" else setting.freeze_step
    engine, *_ = deepspeed.initialize(
        model=task,
        model_parameters=list(task.parameters()),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS),
        config={
            "train_micro_batch_size_per_gpu": batch,
            "steps_per_print": 10**9,
            "gradient_clipping": 1.0,
            "fp16": {"enabled": True, "initial_scale_power": 10},
            "optimizer": {"type": "OneBitAdam", "params": {"lr": lr, "freeze_step": freeze_step}},
        },
    )
    generator, skipped = torch.Generator().manual_seed(10 * seed + engine.global_rank), 0
    for _ in range(STEPS):
        engine.backward(engine(*task.draw(batch, generator)))
        engine.step()
        skipped = 0 if engine.was_step_applied() else skipped + 1
        if skipped == DEAD_AFTER:
            return math.nan
    assert engine.basic_optimizer.adam_freeze_key == (variant != "uncompressed")
    with torch.no_grad():
        return float(task(*task.draw(held_out, torch.Generator().manual_seed(999), held_out=True)))


def verdict(uncompressed: list[float], stock: list[float], patched: list[float]) -> tuple[str, bool]:
    if not all(map(math.isfinite, patched)):
        return "diverges", False
    if all(map(math.isfinite, stock)):
        change = statistics.mean(patched) / statistics.mean(stock) - 1
        return f"{change:+.1%} on stock's mean", change <= 0.01
    change = max(ours / theirs for ours, theirs in zip(patched, uncompressed)) - 1
    return f"{change:+.1%} on uncompressed, worst seed", change <= 0.10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    # On this release no other defect touches these runs, so stock differs by this patch alone.
    parser.add_argument("--deepspeed", default="0.15.4", metavar="X.Y.Z")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="the settings whose name holds this text")
    parser.add_argument("--floor", type=float, default=onebit_variance.FLOOR)
    parser.add_argument("--earliest-freeze", type=int, default=onebit_variance.EARLIEST_FREEZE)
    options = parser.parse_args()
    use_release(options.deepspeed)
    prepare_cpu()

    def losses(setting: Setting, variant: str) -> list[float]:
        found = []
        for seed in range(options.seeds):
            by_rank = run_ranks(train, setting, seed, variant, options.floor, options.earliest_freeze, seconds=300)
            assert len(set(map(repr, by_rank))) == 1, f"the ranks disagree: {by_rank}"
            found.append(by_rank[0])
        return found

    baselines: dict[str, list[float]] = {}
    failed: list[Setting] = []

    def row(setting: Setting) -> list[object]:
        if setting.name not in baselines:
            baselines[setting.name] = losses(setting, "uncompressed")
        columns = [baselines[setting.name], losses(setting, "stock"), losses(setting, "patched")]
        text, holds = verdict(*columns)
        if not holds:
            failed.append(setting)
        cells = [", ".join(f"{loss:.3f}" for loss in column) for column in columns]
        return [setting.name, setting.freeze_step, *cells, text if holds else f"{text}: FAILS"]

    header = ["Model", "`freeze_step`", "Uncompressed", "Stock", "Patched", "Patched is"]
    print_table(header, (row(each) for each in SETTINGS if options.only in each.name))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
