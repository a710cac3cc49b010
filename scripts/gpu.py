"""Runs everything that needs a GPU, the most valuable first, in parts of under eight minutes. It needs no network.

It goes on where the results file ends, and writes patches/gpu.md from a real run's results.

examples:
  python scripts/gpu.py                 all of it
  python scripts/gpu.py --parts 1       the next part
  python scripts/gpu.py --workers 5     five tests at a time, where a job can share the GPU
  python scripts/gpu.py --rehearse      on the CPU, with a few of the tests and short benchmarks
  python scripts/gpu.py --parts 0       only write the page

exit codes: 0 if nothing has failed so far, 1 if something has, 2 for unusable input
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from maintenance import gpu_log
from maintenance.fingerprint import fingerprint
from maintenance.markdown import table

ROOT = Path(__file__).resolve().parent.parent
RESULTS, PAGE = ROOT / "benchmarks" / "gpu-results.json", ROOT / "patches" / "gpu.md"
_HEADING = "# Results on a GPU\n\n<!-- Written by scripts/gpu.py. -->\n"
LAST_START, PART = 300, 460  # In a part, no test starts after LAST_START seconds, and all end by PART.
_LAST_BENCHMARK_START, _REHEARSED = 150, 2
_PROBE = """
import importlib.metadata as m, json, torch
gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(json.dumps({"gpus": gpus, "torch": torch.__version__, "deepspeed": m.version("deepspeed")}))
"""
Results = dict[str, Any]


class GpuJob(NamedTuple):
    title: str
    arguments: str  # of pytest, or of Python for a benchmark
    in_rehearsal: str = ""  # These arguments are added to shorten a benchmark.
    shares_gpu: bool = False  # Its tests depend neither on timing nor on most of the GPU's memory.

    @property
    def is_benchmark(self) -> bool:
        return self.arguments.startswith("benchmarks/")


_SHORT = "--builds 1 --rounds 2"
_ALONE = "test_forced_race or test_a_partition"
JOBS = (
    GpuJob("The plugin's own work, under forced races", "tests/end_to_end/test_streams.py"),
    GpuJob("Fingerprints in half precision", "tests/fingerprint/test_fingerprints.py", shares_gpu=True),
    GpuJob(
        "The live audit with FusedAdam and CPU Adam", "tests/end_to_end/test_gpu.py -k test_the_audit", shares_gpu=True
    ),
    GpuJob("Forced stream races, and a huge partition", f"tests/end_to_end/test_gpu.py -k '{_ALONE}'"),
    GpuJob(
        "Healthy runs keep their bits, and their counts",
        "tests/end_to_end/test_harmless.py tests/end_to_end/test_cost.py",
        shares_gpu=True,
    ),
    GpuJob("Iteration time, ZeRO-2", "benchmarks/step_time.py --builds 2 --rounds 50", _SHORT),
    GpuJob("Every repair, red and green", "tests/patches/test_scenarios.py", shares_gpu=True),
    GpuJob("Peak memory", "benchmarks/peak_memory.py", "--stages 2"),
    GpuJob("Iteration time, ZeRO-3", "benchmarks/step_time.py --stage 3 --builds 2 --rounds 50", _SHORT),
    GpuJob(
        "DeepSpeed's own Adam, Trainer, Lightning",
        f"tests/end_to_end/test_gpu.py -k 'not (test_the_audit or {_ALONE})'",
        shares_gpu=True,
    ),
    GpuJob("The frameworks against DDP", "tests/patches/test_stacks.py", shares_gpu=True),
)


def execute(arguments: list[str], seconds: float, **variables: str) -> tuple[int | None, str]:
    """Runs Python, and returns its exit code and its output. The code is None if it had to be killed."""
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "scripts"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1", **variables}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams: dict[str, Any] = {"stdout": output, "stderr": output}
        child = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True, **streams
        )
        try:
            code = child.wait(seconds)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # This ends its ranks too.
                child.wait()
        output.seek(0)
        return code, output.read()


def run_tests(job: GpuJob, entry: dict[str, Any], start: float, rehearses: bool, workers: int = 1) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "log")).touch()
        for test, result in entry["results"].items():
            gpu_log.log(log, test, **result)
        marks = "not gpu and not harm and not compiles" if rehearses else "gpu"
        command = ["-m", "pytest", "-q", "-p", gpu_log.__name__, "-m", marks, *shlex.split(job.arguments)]
        limits = {gpu_log.DEADLINE: str(start + LAST_START), gpu_log.MOST: str(_REHEARSED if rehearses else 0)}

        def work(_: int) -> tuple[int | None, str]:
            return execute(command, start + PART - time.time(), **limits, **{gpu_log.LOG: str(log)})

        with ThreadPoolExecutor(workers) as pool:
            ends = list(pool.map(work, range(workers if job.shares_gpu else 1)))
        before, entry["results"] = len(entry["results"]), gpu_log.read_log(log)
    codes = {code for code, _ in ends}
    entry["done"] = not (gpu_log.OUT_OF_TIME in codes or (None in codes and len(entry["results"]) > before))
    for code, output in ends if entry["done"] else ():
        if not (code in (0, 1, 5) and entry["results"]):  # pytest exits with 5 if nothing was left to run.
            entry["results"]["pytest"] = {"outcome": "failed", "text": output[-2000:]}


def run_benchmark(job: GpuJob, entry: dict[str, Any], start: float, rehearses: bool) -> None:
    arguments = f"{job.arguments} {job.in_rehearsal}" if rehearses else job.arguments
    code, output = execute(shlex.split(arguments), start + PART - time.time())
    outcome = {0: "passed", None: "killed"}.get(code, "failed")
    entry.update(done=True, results={job.arguments: {"outcome": outcome, "text": output[-2000:]}})


def run_part(results: Results, path: Path, jobs: tuple[GpuJob, ...] = JOBS, workers: int = 1) -> bool:
    """Returns whether anything is left."""
    start = time.time()
    for job in jobs:
        entry = results["jobs"].setdefault(job.title, {"done": False, "results": {}})
        while not entry["done"]:
            if time.time() - start > (_LAST_BENCHMARK_START if job.is_benchmark else LAST_START):
                return True
            if job.is_benchmark:
                run_benchmark(job, entry, start, results["rehearsal"])
            else:
                run_tests(job, entry, start, results["rehearsal"], workers)
            path.write_text(json.dumps(results, indent=1), encoding="utf-8")
            print(f"{job.title}: {counts_of(entry)}", flush=True)
    return False


def counts_of(entry: dict[str, Any]) -> str:
    counts = Counter(each["outcome"] for each in entry["results"].values())
    parts = [f"{count} {name}" for name, count in counts.items()]
    return ", ".join(parts if entry["done"] else [*parts, "unfinished"])


def failures(results: Results) -> list[str]:
    entries = (each for entry in results["jobs"].values() for each in entry["results"].items())
    return [name for name, result in entries if result["outcome"] in ("failed", "killed")]


def render(results: Results | None) -> str:
    if results is None:
        return "\nNothing has run on a GPU yet.\n"
    setting, entries = results["setting"], [(job, results["jobs"].get(job.title)) for job in JOBS]
    lines = [
        "",
        f"Measured on {', '.join(setting['gpus']) or 'the CPU, as a rehearsal'}, with torch {setting['torch']}, "
        f"DeepSpeed {setting['deepspeed']}, and the code of fingerprint {setting['code']}.",
        "",
        *table(["What", "Result"], ([job.title, counts_of(entry) if entry else "not run"] for job, entry in entries)),
    ]
    if failed := failures(results):
        lines += ["", "These did not pass:", "", *(f"- `{name}`" for name in failed)]
    for job, entry in entries:
        if (
            job.is_benchmark
            and entry
            and (result := entry["results"].get(job.arguments, {})).get("outcome") == "passed"
        ):
            lines += ["", f"`python {job.arguments}`", "", "```", result["text"].rstrip(), "```"]
    return "\n".join(lines) + "\n"


def render_page(results: Results | None) -> str:
    return _HEADING + render(results)


def stored_results(path: Path) -> Results | None:
    return json.loads(path.read_bytes()) if path.exists() else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", type=int, metavar="N", help="stop after so many")
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="tests at a time; each takes three cores")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--results", type=Path, metavar="FILE", help=f"default: {RESULTS.relative_to(ROOT)}")
    options = parser.parse_args()
    path = options.results or (ROOT / "build" / "gpu-rehearsal.json" if options.rehearse else RESULTS)
    try:
        results = stored_results(path)
    except ValueError as error:
        parser.error(f"{path} is not a results file ({error}).")
    if options.parts != 0:
        code, output = execute(["-c", _PROBE], 120)
        if code != 0:
            parser.error(f"torch and DeepSpeed must be installed:\n{output[-500:]}")
        setting = {**json.loads(output.splitlines()[-1]), "code": fingerprint()}
        if not (setting["gpus"] or options.rehearse):
            parser.error("torch finds no GPU. To try the command on the CPU, add --rehearse.")
        results = results or {"setting": setting, "rehearsal": options.rehearse, "jobs": {}}
        if (results.get("setting"), results.get("rehearsal")) != (setting, options.rehearse):
            parser.error(f"{path} is of other hardware, releases or code. Move it away, or give --results.")
        path.parent.mkdir(parents=True, exist_ok=True)
        for _ in itertools.islice(itertools.count(), options.parts):
            if not run_part(results, path, workers=max(1, options.workers)):
                break
    if path == RESULTS:
        PAGE.write_text(render_page(results), encoding="utf-8")
    print(render(results))
    if results:
        print(f"The results are in {path}.")
    return int(bool(results and failures(results)))


if __name__ == "__main__":
    sys.exit(main())
