"""Times a training iteration with the plugin, as a paired ratio to stock DeepSpeed.

Four engines live in the same ranks and take turns in a shuffled order: stock, a second stock engine as the control,
the plugin with its defaults, and stock with the usual hand-written guard. It uses the GPUs if there are any.

examples:
  python benchmarks/step_time.py --deepspeed 0.16.9 --precision fp16
  python benchmarks/step_time.py --model distilbert/distilgpt2 --lora
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import gc
import importlib
import os
import platform
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from shared import half_matmul_in_fp32, use_release

import ds_gradfix
from ds_gradfix.compat.hooks.points import HOOK_POINTS
from ds_gradfix.runtime import lifecycle
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import accelerator, torch
from ds_gradfix.verify.harness.ranks import device_count, run_ranks

VARIANTS = ("stock", "control", "patched", "guard")
LAYERS, WIDTH, ROWS, TOKENS = 120, 256, 4, 32
WARM_UP = 4  # By then, the first audits and ZeRO-3's trace are over.
GUARD_ROUNDS = 12  # The guard's cost is so large that it needs no more.


def make_model(options: argparse.Namespace) -> tuple[Any, Callable[[Any], Any]]:
    """The model, and the function that gives an engine's loss."""
    torch.manual_seed(0)
    device = accelerator().current_device_name()
    if options.model is None:
        model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        for layer in model:  # Otherwise the gradients vanish, and the CPU crawls through denormals.
            torch.nn.init.eye_(layer.weight)
        dtype = torch.float16 if options.precision == "fp16" else torch.bfloat16
        rows = torch.randn(ROWS, WIDTH).to(device, dtype)
        return model, lambda engine: engine(rows).float().square().mean()
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model).train()
    if options.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    ids = torch.randint(model.config.vocab_size, (1, TOKENS)).to(device)
    return model, lambda engine: engine(input_ids=ids, labels=ids).loss


def make_iteration(options: argparse.Namespace, guard: bool) -> Callable[[], None]:
    import deepspeed

    model, loss_of = make_model(options)
    trainable = [param for param in model.parameters() if param.requires_grad]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "steps_per_print": 10**9,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 5e6, "allgather_bucket_size": 5e7},
        options.precision: {"enabled": True, **({"initial_scale_power": 7} if options.precision == "fp16" else {})},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(trainable, 1e-6), config=config)
    bad: list[bool] = []
    for param in trainable if guard else ():  # Under ZeRO, only a hook can see the gradient.
        param.register_hook(lambda gradient: bad.append(not gradient.isfinite().all()))

    def iteration() -> None:
        engine.backward(loss_of(engine))
        if guard:
            torch.distributed.all_reduce(torch.tensor(float(any(bad)), device=engine.device))
            bad.clear()
        engine.step()
        assert engine.skipped_steps == 0

    return iteration


def point_functions() -> list[tuple[Any, str, Any]]:
    found = []
    for target in (target for point in HOOK_POINTS.values() for target in point.targets if target.exists()):
        *owners, name = target.path.split(".")
        module = importlib.import_module(target.module)
        owner = getattr(module, owners[0]) if owners else module
        found.append((owner, name, getattr(owner, name)))
    return found


def keep_freed_memory() -> None:
    """Keeps it as a GPU's caching allocator does. Page faults would otherwise be a tenth of an iteration."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def take_own_cores() -> None:
    """Keeps gloo's polling thread off the other rank's core, where it causes half of a ZeRO-3 iteration's noise."""
    if platform.system() == "Linux":
        cores = sorted(os.sched_getaffinity(0))
        own = cores[torch.distributed.get_rank() :: torch.distributed.get_world_size()] or cores
        for thread in map(int, os.listdir("/proc/self/task")):
            os.sched_setaffinity(thread, own)


def measure(options: argparse.Namespace, seed: int) -> dict[str, list[float]]:
    """One rank's seconds per iteration, round by round."""
    on_cpu = accelerator().device_name() == "cpu"
    if on_cpu:
        keep_freed_memory()
        take_own_cores()
    stock_functions = point_functions()
    ds_gradfix.apply()
    patched_functions = point_functions()

    def switch_to(variant: str) -> None:
        """Swaps DeepSpeed's methods, so that the stock engines do not pay even for the plugin's idle wrappers."""
        for owner, name, function in patched_functions if variant == "patched" else stock_functions:
            setattr(owner, name, function)

    chance, iterations = random.Random(seed), {}
    first = seed % len(VARIANTS)  # An engine's place in memory can be worth 1%, so each has each place in turn.
    for variant in VARIANTS[first:] + VARIANTS[:first]:
        switch_to(variant)
        iterations[variant] = make_iteration(options, guard=variant == "guard")
        if variant == "patched":
            patched_functions = point_functions()  # Some are wrapped only now.
    seconds: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
    gc.freeze()  # A full collection would charge one engine for the objects of all four.
    with half_matmul_in_fp32() if options.model and on_cpu else contextlib.nullcontext():
        for number in range(WARM_UP + options.rounds):
            playing = VARIANTS if number < WARM_UP + GUARD_ROUNDS else VARIANTS[:-1]
            for variant in chance.sample(playing, len(playing)):
                switch_to(variant)
                torch.distributed.barrier()
                accelerator().synchronize()
                start = time.perf_counter()
                iterations[variant]()
                accelerator().synchronize()
                seconds[variant].append(time.perf_counter() - start)
    assert ds_gradfix.last_step(lifecycle.current.builder.latest()).step == WARM_UP + options.rounds
    return {variant: times[WARM_UP:] for variant, times in seconds.items()}


def summary(ratios_by_build: list[list[float]]) -> str:
    """The median, and a 95% bootstrap interval that resamples the builds, and the rounds within each."""
    chance = random.Random(0)

    def resampled() -> float:
        builds = chance.choices(ratios_by_build, k=len(ratios_by_build))
        return statistics.median(ratio for build in builds for ratio in chance.choices(build, k=len(build)))

    low, *_, high = statistics.quantiles([resampled() for _ in range(1000)], n=40)
    return f"{statistics.median(ratio for build in ratios_by_build for ratio in build):.3f} ({low:.3f} to {high:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--deepspeed", metavar="X.Y.Z", help="default: the installed release")
    parser.add_argument("--stage", type=int, choices=range(4), default=2)
    parser.add_argument("--precision", choices=("bf16", "fp16"), default="bf16")
    parser.add_argument("--model", help=f"a causal language model; default: {LAYERS} Linear({WIDTH}, {WIDTH}) layers")
    parser.add_argument("--lora", action="store_true", help="with --model")
    parser.add_argument("--builds", type=int, default=4, help="fresh ranks and engines; best a multiple of 4")
    parser.add_argument("--rounds", type=int, default=75, help="per build")
    options = parser.parse_args()
    if options.deepspeed:
        use_release(options.deepspeed)
    devices = device_count()
    ranks = min(devices, 2) or 2
    builds = [
        run_ranks(measure, options, seed, ranks=ranks, seconds=600 + 60 * options.rounds, on_device=devices > 0)[0]
        for seed in range(options.builds)
    ]
    lora = " with LoRA" if options.lora else ""
    stock_ms = 1000 * statistics.median(each for build in builds for each in build["stock"])
    print(
        f"DeepSpeed {installed_release()}, ZeRO-{options.stage}, {options.precision}, {options.model or 'linear'}"
        f"{lora}, {ranks} {'GPU' if devices else 'CPU'} ranks: stock takes {stock_ms:.0f} ms"
    )
    for variant in VARIANTS[1:]:
        ratios = [[own / stock for own, stock in zip(build[variant], build["stock"])] for build in builds]
        print(f"  {variant:8} over stock: {summary(ratios)}")


if __name__ == "__main__":
    main()
