"""Measures the plugin's own time and memory: by the number of tensors, over many steps, and at start-up."""

from __future__ import annotations

import argparse
import gc
import os
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from shared import print_table, use_release

import ds_gradfix
from ds_gradfix.runtime import dispatch
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.ranks import run_ranks

PACKAGE = Path(ds_gradfix.__file__).parent
TENSOR_SIZE = 8


class OwnClock:
    """Adds up the CPU time inside the plugin's chains of hooks, less that of the DeepSpeed code which they call."""

    def __init__(self) -> None:
        self.seconds, self._since, self._ours = 0.0, 0.0, False
        run_chain = dispatch.run_chain
        innermost = (lambda call, adapter: self._charge(False, call.proceed), None)
        dispatch.run_chain = lambda kind, chain, *rest: self._charge(
            True, lambda: run_chain(kind, (*chain, innermost), *rest)
        )

    def _charge(self, ours: bool, work: Callable[[], Any]) -> Any:
        before = self._ours
        self._switch(ours)
        result = work()
        self._switch(before)
        return result

    def _switch(self, ours: bool) -> None:
        now = time.thread_time()
        if self._ours:
            self.seconds += now - self._since
        self._since, self._ours = now, ours

    def of(self, work: Callable[[], Any]) -> float:
        before = self.seconds
        work()
        return self.seconds - before


def own_bytes() -> int:
    """Python objects that the plugin's lines have allocated, and that are still alive."""
    gc.collect()
    snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, str(PACKAGE / "*"))])
    return sum(trace.size for trace in snapshot.traces)


def make_step(tensors: int, stage: int) -> Callable[[], None]:
    import deepspeed

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(torch.ones(TENSOR_SIZE) for _ in range(tensors))

        def forward(self) -> Any:
            return torch.stack(list(self.weights)).float().square().mean()

    ds_gradfix.apply()
    model = Model()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "steps_per_print": 10**9,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1e4, "allgather_bucket_size": 1e6},
    }
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    # That check is quadratic in the tensors, and would take many minutes for 20,000.
    with mock.patch.object(deepspeed.DeepSpeedEngine, "_check_for_duplicates"):
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step() -> None:
        engine.backward(engine())
        engine.step()

    return step


def own_times(tensors: int, stage: int) -> tuple[float, float]:
    """Returns the plugin's own seconds in an audited step, and in an ordinary one."""
    clock, step = OwnClock(), make_step(tensors, stage)
    gc.disable()  # A collection would be charged to whoever happens to allocate.
    _, *audited, one, two, three = (clock.of(step) for _ in range(6))
    return min(audited), min(one, two, three)


def own_memory(tensors: int, stage: int) -> int:
    tracemalloc.start()
    step = make_step(tensors, stage)
    for _ in range(4):
        step()
    return own_bytes()


def long_run(steps: int, stage: int) -> list[tuple[int, float, int]]:
    """For each tenth of the run: its last step, the median own time, and the own memory."""
    tracemalloc.start()
    clock, step = OwnClock(), make_step(4, stage)
    tenth = steps // 10
    return [(n * tenth, statistics.median(clock.of(step) for _ in range(tenth)), own_bytes()) for n in range(1, 11)]


def start_up(variable: str) -> float:
    """What the .pth file's line takes in a fresh interpreter that has imported only what site does."""
    line = (PACKAGE.parent / "ds_gradfix_startup.pth").read_text().strip()
    code = f"import site, time; start = time.perf_counter(); exec({line!r}); print(time.perf_counter() - start)"
    environment = {**os.environ, "DS_GRADFIX": variable, "PYTHONPATH": str(PACKAGE.parent)}
    command = [sys.executable, "-S", "-c", code]
    return statistics.median(float(subprocess.check_output(command, env=environment)) for _ in range(21))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deepspeed", metavar="X.Y.Z", help="default: the installed release")
    parser.add_argument("--stage", type=int, choices=(1, 2), default=2)
    parser.add_argument("--tensors", type=int, nargs="*", default=[200, 2000, 20000])
    parser.add_argument("--steps", type=int, default=10000)
    options = parser.parse_args()
    print(f"start-up: {1000 * start_up(''):.2f} ms with DS_GRADFIX unset, {1000 * start_up('1'):.2f} ms with it set")
    if options.deepspeed:
        use_release(options.deepspeed)

    def row(tensors: int) -> list[object]:
        audited, ordinary = run_ranks(own_times, tensors, options.stage, seconds=3600)[0]
        memory = run_ranks(own_memory, tensors, options.stage, seconds=3600)[0]
        return [tensors, f"{1000 * ordinary:.2f}", f"{1000 * audited:.1f}", f"{memory / 1024:.0f}"]

    print()
    print_table(["Tensors", "Step, ms", "Audited, ms", "Memory, KiB"], map(row, options.tensors))
    print("\nA long run with 4 tensors, slowed by tracemalloc:\n")
    tenths = run_ranks(long_run, options.steps, options.stage, seconds=3600)[0]
    rows = ([step, f"{1000 * seconds:.2f}", f"{memory / 1024:.1f}"] for step, seconds, memory in tenths)
    print_table(["Steps", "Step, ms", "Memory, KiB"], rows)


if __name__ == "__main__":
    main()
