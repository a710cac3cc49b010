"""Runs the scenarios on DeepSpeed releases and on stacks of libraries, and writes the pages under patches/.

Stock's results are stored, and are not measured again for an edit of the plugin.

examples:
  python scripts/matrix.py                        new or changed scenarios, on the pinned releases and stacks
  python scripts/matrix.py --redo gas-scaling     one patch's rows, on every release or stack
  python scripts/matrix.py 0.18.9 --redo failed   the failures on one release
  python scripts/matrix.py 0.21.0                 add a release
  python scripts/matrix.py --redo all             all rows and the stamp, for a release of ds_gradfix

exit codes: 0 if all is well, 1 for a failure or a range to correct, 2 for unusable input
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from maintenance import matrix, matrix_pages, results
from maintenance.measuring import measure_target
from maintenance.releases import install_release
from maintenance.results import BY_ID, ROOT, MatrixTarget, read_results, scenarios_on
from maintenance.stacks import find_stack, install_stack
from packaging.version import Version

from ds_gradfix import __version__
from ds_gradfix.errors import GradfixError
from ds_gradfix.versions import tested_releases

TESTED = ROOT / "ds_gradfix" / "tested_releases.txt"


def find_target(name: str) -> MatrixTarget:
    try:
        stack = find_stack(name)
    except ValueError:
        return MatrixTarget(str(Version(name)))
    return MatrixTarget(stack.deepspeed, stack)


def ids_to_measure(target: MatrixTarget, redo: list[str]) -> list[str]:
    stored = read_results(target)
    if not redo:
        return matrix.missing_ids(target, stored)
    names = {*redo, *matrix.failed_ids(stored)} if "failed" in redo else set(redo)
    return [each.id for each in scenarios_on(target) if names & {"all", each.patch, each.id}]


def run_worker(target: MatrixTarget, ids: list[str], stock_too: bool) -> bool:
    """Measures one target in a process of its own, which can import its DeepSpeed. Returns whether it finished."""
    command = [sys.executable, __file__, "--worker", str(target), *(["--stock"] if stock_too else []), "--redo", *ids]
    done = subprocess.run(command, capture_output=True, text=True)
    details = [line for line in done.stdout.splitlines() if line.startswith(matrix.FAILED)]
    ending = f"unfinished\n{done.stderr[-2000:]}" if done.returncode else f"measured {len(ids)}"
    print(f"{target}: {ending}", *details, sep="\n  ", flush=True)
    return not done.returncode


def measure(targets: list[MatrixTarget], options: argparse.Namespace, commit: str) -> bool:
    """Given a commit, it notes each target that passes on it, so that an interrupted run can go on."""
    passed = ROOT / "build" / "matrix" / commit
    left = (each for each in targets if not (commit and (passed / str(each)).exists()))
    work = {target: ids for target in left if (ids := ids_to_measure(target, options.redo))}
    for target in work:  # Stacks share libraries, so they are installed one after another.
        install_stack(target.stack) if target.stack else install_release(target.release)

    def run(target: MatrixTarget) -> bool:
        finished = run_worker(target, work[target], options.stock)
        if commit and finished and not matrix.failed_ids(read_results(target)):
            passed.mkdir(parents=True, exist_ok=True)
            (passed / str(target)).touch()
        return finished

    with ThreadPoolExecutor(options.jobs) as pool:
        return all(list(pool.map(run, work)))


def committed_code() -> str:
    if changes := subprocess.check_output(["git", "status", "--short", "ds_gradfix", "scripts"], cwd=ROOT, text=True):
        raise GradfixError(f"The stamp names a commit, so commit these changes first:\n  {changes.splitlines()[0]}")
    # Results can be committed in between, and an interrupted run still goes on.
    latest = ["git", "log", "-1", "--format=%h", "--", "ds_gradfix", "scripts"]
    return subprocess.check_output(latest, cwd=ROOT, text=True).strip()


def list_new_releases(stored: results.Matrix) -> None:
    whole = (each for each, rows in stored.items() if not (matrix.missing_ids(each, rows) or matrix.failed_ids(rows)))
    if new := [each.release for each in whole if not each.stack and each.release not in tested_releases()]:
        TESTED.write_text("".join(f"{release}\n" for release in sorted({*new, *tested_releases()}, key=Version)))
        tested_releases.cache_clear()
        subprocess.run([sys.executable, ROOT / "scripts" / "config_keys.py", *new], check=True)
        print(f"Now listed as tested: {', '.join(new)}")


def update(options: argparse.Namespace) -> bool:
    commit = committed_code() if "all" in options.redo and not options.targets else ""
    targets = options.targets or (results.all_targets() if options.redo else results.pinned_targets())
    finished = measure(targets, options, commit)
    stored = results.read_matrix()
    problems = [
        f"{each} {name}: {rows[name].patched}" for each, rows in stored.items() for name in matrix.failed_ids(rows)
    ]
    if commit and finished and not problems:
        results.STAMP.write_text(json.dumps({"version": __version__, "commit": commit}) + "\n")
    list_new_releases(stored)
    for page, text in matrix_pages.render(stored).items():
        page.write_text(text, encoding="utf-8")
    problems += [text for patch in matrix.MEASURED for text in matrix.disagreements(patch, stored)]
    print(*problems or ["No stored result is a failure, and the declared ranges agree with the results."], sep="\n")
    return finished and not problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", type=find_target, help="releases, or stacks by their transformers")
    parser.add_argument("--redo", nargs="+", default=[], metavar="NAME", help="patch, scenario, control, failed, all")
    parser.add_argument("--stock", action="store_true", help="redo stock too, after an edit of a scenario's code")
    parser.add_argument("--jobs", type=int, default=2, help="releases or stacks at a time")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.redo) - {"all", "failed", *BY_ID, *(each.patch for each in BY_ID.values())}:
        parser.error(f"no scenario or patch with scenarios is named {', '.join(sorted(unknown))}")
    if options.stock and not options.redo:
        parser.error("--stock needs --redo, to say which rows")
    if options.worker:
        measure_target(options.targets[0], options.redo, options.stock)
        return 0
    try:
        return 0 if update(options) else 1
    except GradfixError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
