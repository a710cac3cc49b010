"""Runs the framework scenarios on each stack of patches/stacks.csv, and writes the table in docs/frameworks.md.

It resumes: only results that are missing are measured. A failure stays on record until it is asked for again.

examples:
  python scripts/stack_matrix.py                   every stack
  python scripts/stack_matrix.py 4.47.1 --redo     one stack again, by its transformers or its whole name
  python scripts/stack_matrix.py --redo-failed     the failures again
  python scripts/stack_matrix.py --redo-stale      the results that were measured with other code
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from maintenance import matrix, stack_matrix
from maintenance.stacks import Stack, find_stack, install_stack, listed_stacks, use_stack

from ds_gradfix.verify.scenarios import STACK_SCENARIOS


def measure_stack(stack: Stack) -> None:
    use_stack(stack)
    results = matrix.read_results(path := stack_matrix.path_of(stack))
    for scenario in (each for each in STACK_SCENARIOS if each.id not in results):
        results[scenario.id], patched = stack_matrix.measure(scenario, stack, results)
        matrix.write_results(path, results)
        if results[scenario.id].patched != "right":
            print(f"{stack} {scenario.id}: {results[scenario.id].patched} ({patched})", *patched.warnings[:1])


def results_to_keep(stack: Stack, redo: bool, redo_stale: bool, redo_failed: bool) -> matrix.Results:
    wanted = {each.id for each in STACK_SCENARIOS}
    stored = {} if redo else matrix.read_results(stack_matrix.path_of(stack))
    if redo_stale:
        wanted -= {*matrix.stale_rows(stored)}
    if redo_failed:
        wanted -= {*matrix.failed_rows(stored)}
    return {name: row for name, row in stored.items() if name in wanted}


def bring_up_to_date(stack: Stack, kept: matrix.Results) -> None:
    """In a process of its own, which can import only one stack."""
    matrix.write_results(stack_matrix.path_of(stack), kept)
    if len(kept) < len(STACK_SCENARIOS):
        start = time.monotonic()
        done = subprocess.run([sys.executable, __file__, "--worker", str(stack)], capture_output=True, text=True)
        findings = [line for line in done.stdout.splitlines() if line.startswith(str(stack))]
        ending = f"{stack}: {time.monotonic() - start:.0f} s" if not done.returncode else done.stderr[-2000:]
        print(*findings, ending, sep="\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stacks", nargs="*", type=find_stack)
    parser.add_argument("--redo", action="store_true", help="measure stored results again")
    parser.add_argument("--redo-stale", action="store_true", help="measure again those that are from other code")
    parser.add_argument("--redo-failed", action="store_true", help="measure again those that have failed")
    parser.add_argument("--jobs", type=int, default=2, help="stacks at a time")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        measure_stack(*options.stacks)
        return 0
    stack_matrix.RESULTS.mkdir(exist_ok=True)
    stacks = options.stacks or listed_stacks()
    kept = {stack: results_to_keep(stack, options.redo, options.redo_stale, options.redo_failed) for stack in stacks}
    for stack in stacks:  # one after another, as they share libraries
        if len(kept[stack]) < len(STACK_SCENARIOS):
            install_stack(stack)
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(bring_up_to_date, kept, kept.values()))
    results, page = stack_matrix.read_all(), stack_matrix.PAGE
    manual = page.read_text(encoding="utf-8").partition(stack_matrix.MARK)[0]
    page.write_text(manual + stack_matrix.MARK + stack_matrix.render(results), encoding="utf-8")
    measured = {stack: results[stack] for stack in stacks}
    problems = stack_matrix.failures(measured)
    problems += [text for patch in stack_matrix.OF_FRAMEWORKS for text in stack_matrix.needless(patch, measured)]
    print(*problems or ["No run is silently wrong, and the declared versions agree with the results."], sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
