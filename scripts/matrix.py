"""Runs every scenario on DeepSpeed releases, and writes patches/README.md and the list of tested releases from that.

It resumes: only results that are missing are measured. A failure stays on record until --redo asks for it.

examples:
  python scripts/matrix.py                      every release that has results or is listed as tested
  python scripts/matrix.py 0.21.0               add a release
  python scripts/matrix.py --redo gas-scaling   measure one patch again, everywhere
  python scripts/matrix.py --redo failed        measure the failures again
  python scripts/matrix.py --stale              say which results are from other code; exits with 1 if any are
  python scripts/matrix.py --redo stale         measure those again
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from maintenance import matrix, upstream
from maintenance.fingerprint import fingerprint
from maintenance.matrix import Row
from maintenance.releases import count_as_tested, use_release
from packaging.version import Version

from ds_gradfix.facts import tested_releases
from ds_gradfix.patches import PATCHES
from ds_gradfix.verify.harness.plugin import PATCHED
from ds_gradfix.verify.harness.ranks import reusing_ranks
from ds_gradfix.verify.replay.trial import run_trial
from ds_gradfix.verify.scenarios import CONTROLS, SCENARIOS, Scenario

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "patches" / "results"
PAGE = ROOT / "patches" / "README.md"
TESTED = ROOT / "ds_gradfix" / "tested_releases.txt"


def measure_control(name: str) -> Row:
    stock, patched = run_trial(CONTROLS[name], None), run_trial(CONTROLS[name], PATCHED)
    changed = stock.verdict == patched.verdict == "right" and stock.digest != patched.digest
    return Row(
        stock.verdict,
        "",
        "changed" if changed else "false alarm" if patched.warnings else patched.verdict,
        fingerprint(),
    )


def measure_scenario(scenario: Scenario, release: str, results: matrix.Results) -> Row:
    (patch,) = (each for each in PATCHES if each.name == scenario.patch)
    stock, patched = scenario.run(None), scenario.run(PATCHED)
    proven = any(map(matrix.proves_patch, matrix.rows_proving(patch.name, scenario.proves, results)))
    declared = any(each.covers(release) for each in patch.affects if each.name == scenario.proves)
    open_question = stock.problems and patch.repairs and declared and not proven
    without = scenario.run({"disable": [patch.name]}).verdict if open_question else ""
    if patched.problems and matrix.patched_verdict(patched) != "warned":
        print(f"{release} {scenario.id}: {patched}", flush=True)
    return Row(stock.verdict, without, matrix.patched_verdict(patched, patch.name, stock), fingerprint())


def measure_release(release: str) -> None:
    use_release(release)
    count_as_tested(release)
    path, scenarios = RESULTS / f"{release}.csv", {each.id: each for each in SCENARIOS}
    results = matrix.read_results(path)
    with reusing_ranks():
        for name in matrix.wanted_ids(release):
            if name in scenarios and name not in results:
                results[name] = measure_scenario(scenarios[name], release, results)
            elif name not in results:
                results[name] = measure_control(name.partition("/")[2])
            matrix.write_results(path, results)


def results_to_keep(release: str, stored: matrix.Results, redo: list[str]) -> matrix.Results:
    wanted = matrix.wanted_ids(release)
    again = {matrix.CONTROL, *(patch.name for patch in PATCHES)} if "all" in redo else set(redo)
    if "stale" in redo:
        again.update(matrix.stale_rows(stored))
    if "failed" in redo:
        again.update(matrix.failed_rows(stored))
    return {name: row for name, row in stored.items() if name in wanted and not {name, name.partition("/")[0]} & again}


def bring_up_to_date(release: str, redo: list[str]) -> None:
    """In a process of its own, which can import only one DeepSpeed."""
    path = RESULTS / f"{release}.csv"
    stored = matrix.read_results(path)
    kept = results_to_keep(release, stored, redo)
    if stored:
        matrix.write_results(path, kept)
    if len(kept) < len(matrix.wanted_ids(release)):
        start = time.monotonic()
        done = subprocess.run([sys.executable, __file__, "--worker", release], capture_output=True, text=True)
        findings = [line for line in done.stdout.splitlines() if line.startswith(release)]
        ending = f"{release}: {time.monotonic() - start:.0f} s" if not done.returncode else done.stderr[-2000:]
        print(*findings, ending, sep="\n", flush=True)


def report_stale() -> int:
    results = matrix.read_all(RESULTS)
    stale = {release: count for release, rows in results.items() if (count := len(matrix.stale_rows(rows)))}
    total = sum(map(len, results.values()))
    print(f"The code is {fingerprint()}. Of {total} results, {sum(stale.values())} were measured with other code.")
    if stale:
        print(f"They are on {', '.join(stale)}. Measure them with --redo stale.")
    return 1 if stale else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("releases", nargs="*")
    parser.add_argument(
        "--redo", nargs="+", default=[], metavar="NAME", help="patches, scenarios, 'control', 'failed', 'stale', 'all'"
    )
    parser.add_argument("--stale", action="store_true", help="measure nothing, and say what is out of date")
    parser.add_argument("--jobs", type=int, default=2, help="releases at a time")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        measure_release(*options.releases)
        return 0
    if options.stale:
        return report_stale()
    RESULTS.mkdir(exist_ok=True)
    releases = options.releases or sorted({*tested_releases(), *matrix.read_all(RESULTS)}, key=Version, reverse=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda release: bring_up_to_date(release, options.redo), releases))
    results = matrix.read_all(RESULTS)
    PAGE.write_text(matrix.render_page(results), encoding="utf-8")
    upstream.write_pages()
    good = matrix.passed(results)
    if bad := [release for release in releases if release not in good]:
        print(f"Failed or unfinished, so the list of tested releases is left as it is: {', '.join(bad)}")
        for release in bad:
            for name in matrix.failed_rows(results.get(release, {})):
                print(f"{release} {name}: {results[release][name].patched}")
        return 1
    TESTED.write_text("".join(f"{release}\n" for release in sorted({*good, *tested_releases()}, key=Version)))
    corrections = [text for patch in matrix.OF_DEEPSPEED for text in matrix.disagreements(patch, results)]
    print(*corrections or ["The declared ranges agree with the results."], sep="\n")
    return 1 if corrections else 0


if __name__ == "__main__":
    sys.exit(main())
