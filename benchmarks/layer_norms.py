"""Times the per-layer norms beside the usual loop over safe_get_full_grad, on the same gradients of a real model.

examples:
  python benchmarks/layer_norms.py
  python benchmarks/layer_norms.py --stage 3 --rounds 5
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from audit import make_step
from shared import half_matmul_in_fp32
from step_time import keep_freed_memory, summary, take_own_cores

import ds_gradfix
from ds_gradfix.callbacks.layer_norms import LayerNormsCallback
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import accelerator, torch
from ds_gradfix.verify.harness.ranks import device_count, run_ranks

GRADIENTS = ("_see_gradients", "_after_step")  # The second holds the all-reduce for all three kinds of norm.
WEIGHTS_AND_UPDATES = ("_before_update", "_after_update")


def measure(options: argparse.Namespace) -> tuple[dict[str, list[float]], float]:
    """Seconds by round, and the largest relative difference between the two ways' gradient norms."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

    if accelerator().device_name() == "cpu":
        keep_freed_memory()
        take_own_cores()
    seconds: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            accelerator().synchronize()
            torch.distributed.barrier()
            start = time.perf_counter()
            result = function(*args)
            accelerator().synchronize()
            seconds[name].append(time.perf_counter() - start)
            return result

        return call

    def loop(read: Callable[[Any], Any]) -> dict[str, float]:
        return {name: read(param).norm().item() for name, param in engine.module.named_parameters()}

    for name in (*GRADIENTS, *WEIGHTS_AND_UPDATES):
        setattr(LayerNormsCallback, name, timed(name, getattr(LayerNormsCallback, name)))
    ds_gradfix.apply(layer_norms_every=1, audit_every=0)
    engine, _ = make_step(options)
    difference = 0.0
    for _ in range(options.rounds + 1):
        ids = torch.randint(1000, (1, options.tokens), device=engine.device)
        with half_matmul_in_fp32():
            engine.backward(engine(input_ids=ids, labels=ids).loss)
        theirs = timed("gradient loop", loop)(safe_get_full_grad)
        engine.step()
        timed("weight loop", loop)(safe_get_full_fp32_param)
        ours = ds_gradfix.layer_norms(engine)
        difference = max(difference, *(abs(ours[name].gradient / norm - 1) for name, norm in theirs.items()))
    return {name: times[1:] for name, times in seconds.items()}, difference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--stage", type=int, choices=range(1, 4), default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.set_defaults(precision="bf16", tokens=32, what="cost")
    options = parser.parse_args()
    seconds, difference = run_ranks(measure, options, seconds=3600, on_device=device_count() > 0)[0]
    print(f"{options.model}, DeepSpeed {installed_release()}, ZeRO-{options.stage}, bf16, 2 ranks")
    rows = {
        "gradients": (["gradient loop"], GRADIENTS),
        "all three, against loops over gradients and weights": (
            ["gradient loop", "weight loop"],
            (*GRADIENTS, *WEIGHTS_AND_UPDATES),
        ),
    }
    for title, ways in rows.items():
        theirs, ours = ([sum(parts) for parts in zip(*(seconds[name] for name in names))] for names in ways)
        ratios = [one / other for one, other in zip(theirs, ours)]
        times = f"{statistics.median(ours) * 1000:.0f} ms for {statistics.median(theirs) * 1000:.0f} ms"
        print(f"{title}: {times}, faster by {summary([ratios])}")
    print(f"largest relative difference in a gradient's norm: {difference:.2g}")


if __name__ == "__main__":
    main()
