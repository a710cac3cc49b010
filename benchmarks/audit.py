"""Fine-tunes a real language model under the live audit: its error, and its cost in a step and in a save.

examples:
  python benchmarks/audit.py error --model HuggingFaceTB/SmolLM2-135M --precision fp16
  python benchmarks/audit.py cost
  python benchmarks/audit.py save --model HuggingFaceTB/SmolLM2-135M
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

from peak_memory import peak_mib, reset_peak, return_freed_memory
from shared import half_matmul_in_fp32, use_release
from step_time import keep_freed_memory, summary, take_own_cores

import ds_gradfix
from ds_gradfix.audit.checks import resume
from ds_gradfix.runtime.status import installed_release
from ds_gradfix.utils.lazy import accelerator, torch
from ds_gradfix.verify.harness.ranks import device_count, run_ranks

MICRO_BATCHES = {10: 4, 20: 4, 30: 16, 40: 64}  # by step. All other steps have one.


def make_step(options: argparse.Namespace) -> tuple[Any, Callable[[int], float]]:
    """Returns the engine, and a function that trains one step of so many micro-batches on Python's manual."""
    import deepspeed
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model).train()
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(" ".join(topics.values()), verbose=False)
    rows = torch.tensor(tokens["input_ids"]).split(options.tokens)[:-1]
    batches = itertools.cycle(rows[torch.distributed.get_rank() :: torch.distributed.get_world_size()])
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "steps_per_print": 10**9,
        "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 5e6, "allgather_bucket_size": 5e7},
        options.precision: {"enabled": True, **({"initial_scale_power": 9} if options.precision == "fp16" else {})},
    }
    if options.what == "save":
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
        config["zero_force_ds_cpu_optimizer"] = False
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=options.what != "cost")
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(micro_batches: int) -> float:
        start = time.perf_counter()
        with half_matmul_in_fp32() if engine.device.type == "cpu" else contextlib.nullcontext():
            for left in reversed(range(micro_batches)):
                ids = next(batches).unsqueeze(0).to(engine.device)
                engine.set_gradient_accumulation_boundary(left == 0)
                engine.backward(engine(input_ids=ids, labels=ids).loss / micro_batches)
        engine.step()
        accelerator().synchronize()
        return time.perf_counter() - start

    return engine, step


def errors(options: argparse.Namespace) -> list[str]:
    keep_freed_memory()
    ds_gradfix.apply(audit_every=1)
    engine, step = make_step(options)
    records = defaultdict(list)
    while (done := sum(map(len, records.values()))) < options.steps:
        step(count := MICRO_BATCHES.get(done, 1))
        if not ds_gradfix.last_step(engine).skipped:
            records[count].append(ds_gradfix.last_audit(engine))
    lines = [
        f"{count:3} micro-batches: {len(its)} audited steps, {sum(len(each.findings) for each in its)} findings, "
        f"{sum({'gradient', 'update', 'weights'} <= set(each.passed) for each in its)} passed, "
        f"largest error {max(each.error for each in its):.2g}"
        for count, its in sorted(records.items())
    ]
    return lines + [finding.text for its in records.values() for each in its for finding in each.findings][:5]


def cost(options: argparse.Namespace, of_memory: bool) -> dict[bool, list[float]]:
    """Returns the figures by whether the step was audited. An audited step also pays for its preparation."""
    if accelerator().device_name() == "cpu":
        return_freed_memory() if of_memory else keep_freed_memory()
        take_own_cores()
    ds_gradfix.apply(audit_every=3)
    _, step = make_step(options)
    figures: dict[bool, list[float]] = {False: [], True: []}
    for number in range(2 + (2 if of_memory else options.steps)):
        torch.distributed.barrier()
        measured = []
        for _ in range(3):
            reset_peak()
            seconds = step(1)
            measured.append(peak_mib() if of_memory else seconds)
        ordinary, preparing, audited = measured
        if number >= 2:  # The first audits and the search for dead parameters are over.
            figures[False].append(ordinary)
            figures[True].append(max(preparing, audited) if of_memory else audited + preparing - ordinary)
    return figures


def saves(options: argparse.Namespace, folder: str) -> list[dict[str, float]]:
    """Returns this rank's CPU time in each save: for all of it, for the audit's part, and for the fingerprints."""
    ds_gradfix.apply()
    engine, step = make_step(options)
    step(1)
    times: list[dict[str, float]] = [{} for _ in range(options.steps)]

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **keywords: Any) -> Any:
            start, result = time.process_time(), function(*arguments, **keywords)
            next(each for each in times if "all" not in each)[name] = time.process_time() - start
            return result

        return run

    with (
        mock.patch.object(resume.ResumeCheck, "_write_file", timed("audit", resume.ResumeCheck._write_file)),
        mock.patch.object(resume, "take_state", timed("fingerprints", resume.take_state)),
    ):
        for _ in times:
            timed("all", engine.save_checkpoint)(folder, "timed")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("error", "cost", "save"))
    parser.add_argument("--deepspeed", metavar="X.Y.Z", help="default: the installed release")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--stage", type=int, choices=range(4), default=2)
    parser.add_argument("--precision", choices=("bf16", "fp16"), default="bf16")
    parser.add_argument("--tokens", type=int, default=32, help="in a micro-batch")
    parser.add_argument(
        "--steps", type=int, help="audited ones; default: 100 for the error, 20 for the cost; or 5 saves"
    )
    options = parser.parse_args()
    options.steps = options.steps or {"error": 100, "cost": 20, "save": 5}[options.what]
    if options.deepspeed:
        use_release(options.deepspeed)
    limits = {"seconds": 7200, "on_device": device_count() > 0}
    print(f"{options.model}, DeepSpeed {installed_release()}, ZeRO-{options.stage}, {options.precision}, 2 ranks")
    if options.what == "error":
        return print(*run_ranks(errors, options, **limits)[0], sep="\n")
    if options.what == "save":
        with tempfile.TemporaryDirectory() as folder:
            ranks = run_ranks(saves, options, folder, **limits)
        own = [max(each["all"] - each["audit"] for each in save) for save in zip(*ranks)]
        print(f"With offload, the save's own time on the slowest rank is {sorted(own)[len(own) // 2]:.2f} s.")
        for part in ("fingerprints", "audit"):
            ratios = [max(each[part] for each in save) / seconds for seconds, *save in zip(own, *ranks)]
            print(f"{part} over that: {summary([ratios])}")
        return None
    times = run_ranks(cost, options, False, **limits)[0]
    ratios = [audited / ordinary for ordinary, audited in zip(times[False], times[True])]
    print(f"audited over ordinary: {summary([ratios])}; ordinary takes {sorted(times[False])[len(ratios) // 2]:.2f} s")
    ranks = run_ranks(cost, options, True, **limits)
    ordinary, audited = (max(peak for rank in ranks for peak in rank[kind]) for kind in (False, True))
    print(f"peak memory: {ordinary:.0f} MiB ordinary, {audited:.0f} MiB audited")


if __name__ == "__main__":
    main()
