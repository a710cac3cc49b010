"""Measures the peak memory of each kind of step, stock against patched, for a model of about 50M parameters.

On CPU ranks it is the largest rank's resident size, which needs Linux. On GPUs it is the allocator's peak.
"""

from __future__ import annotations

import argparse
import ctypes
import math
import re
from pathlib import Path

from shared import print_table, use_release

from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import accelerator, torch
from ds_gradfix.verify.harness.plugin import Plugin, switch_plugin
from ds_gradfix.verify.harness.ranks import device_count, run_ranks

WORDS, WIDTH = 48000, 1024  # The embedding is 98% of the model.
KINDS = ("first", "audited", "audited", "ordinary", "skipped", "traced", "98% frozen", "98% frozen")
_MMAP_THRESHOLD = -3


def return_freed_memory() -> None:
    """Makes freed memory leave the process, so that the resident size follows the tensors."""
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**16)


def reset_peak() -> None:
    if accelerator().device_name() == "cpu":
        Path("/proc/self/clear_refs").write_text("5")
    else:
        accelerator().reset_peak_memory_stats()


def peak_mib() -> float:
    if accelerator().device_name() == "cpu":
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10
    return accelerator().max_memory_allocated() / 2**20


def measure(stage: int, precision: str, plugin: Plugin | None) -> dict[str, float]:
    import deepspeed

    return_freed_memory()
    switch_plugin(plugin)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(WORDS, WIDTH), torch.nn.Linear(WIDTH, WIDTH))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "steps_per_print": 10**9,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2e6, "allgather_bucket_size": 2e6},
        precision: {"enabled": True, **({"initial_scale_power": 7} if precision == "fp16" else {})},
    }
    # The fused kernel has no temporaries, under which the plugin's could hide.
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    peaks: dict[str, float] = {}
    for kind in KINDS:
        model[0].requires_grad_("frozen" not in kind)
        reset_peak()
        loss = engine(torch.arange(4, device=engine.device)).float().square().mean()
        # Outside fp16, stock may apply the NaN. That changes no size.
        engine.backward(loss * (math.nan if kind == "skipped" else 1))
        engine.step()
        peaks[kind] = max(peaks.get(kind, 0), peak_mib())
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deepspeed", metavar="X.Y.Z", help="default: the installed release")
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--precision", choices=("bf16", "fp16"), default="fp16")
    options = parser.parse_args()
    if options.deepspeed:
        use_release(options.deepspeed)
    devices = device_count()
    for stage in options.stages:
        stock, patched = (
            run_ranks(measure, stage, options.precision, plugin, seconds=600, on_device=devices > 0)
            for plugin in (None, {})
        )
        print(
            f"DeepSpeed {installed_release()}, ZeRO-{stage}, {options.precision}, 2 {'GPU' if devices else 'CPU'} ranks"
        )
        rows = []
        for kind in stock[0]:
            theirs, ours = (max(rank[kind] for rank in ranks) for ranks in (stock, patched))
            rows.append([kind, f"{theirs:.0f}", f"{ours:.0f}", f"{ours - theirs:+.0f}"])
        print_table(["Step", "Stock, MiB", "Patched", "More"], rows)


if __name__ == "__main__":
    main()
