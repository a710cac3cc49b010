"""Runs another project's DeepSpeed tests on CPU ranks, without and with the plugin, and lists what differs.

Each result is kept in the cache. So a run goes on where it was stopped, and after a change to the plugin only the
plugin's side runs again. Exits with 1 if a result differs.

examples:
  python scripts/upstream_tests.py deepspeed checkpoints moe --deepspeed 0.19.5
  python scripts/upstream_tests.py transformers --sample 0 --only resume
  python scripts/upstream_tests.py accelerate --tests ../accelerate/tests --side stock
"""

from __future__ import annotations

import argparse
import importlib.metadata
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from maintenance.releases import cache_folder, install_aside, put_first_on_path, use_release
from maintenance.stacks import find_stack, use_stack
from upstream_suites.on_cpu import DeepSpeedOnCpu, HuggingFaceOnCpu
from upstream_suites.projects import PROJECTS, download_tests, paths_by_area
from upstream_suites.report import differences, report_lines
from upstream_suites.results import read_results, results_file
from upstream_suites.session import Selection, Session

import ds_gradfix
from ds_gradfix.errors import GradfixError
from ds_gradfix.verify.harness.cpu import prepare_cpu

TOOLS = ("pytest==8.3.5", "parameterized==0.9.0")
SIDES = {"stock": [False], "plugin": [True], "both": [False, True]}


def use_versions(options: argparse.Namespace) -> None:
    if options.stack:
        use_stack(options.stack)
        del sys.modules["datasets"]  # A stack hides it, but the tests of transformers import it.
    if options.deepspeed:
        use_release(options.deepspeed)


def run_side(options: argparse.Namespace, areas: dict[Path, str], patched: bool) -> Selection:
    """Runs in a fresh process, so that the plugin is there before the tests are imported, or not at all."""
    use_versions(options)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
    prepare_cpu()
    from harm.kernels import build_kernel

    for builder in ("CPUAdamBuilder", "FusedAdamBuilder"):
        build_kernel(builder)
    if patched:
        ds_gradfix.apply()
    sys.path.append(str(options.tests.parent))  # The tests of transformers import each other from there.
    results = results_file(options.project, options.tests, patched)
    session = Session(areas, results, options.sample, options.seconds, options.again)
    # An error may name this folder. With this prefix, it still counts as the same error on both sides.
    with tempfile.TemporaryDirectory(prefix="ds_gradfix_") as scratch:
        os.chdir(scratch)
        tempfile.tempdir = scratch  # A test that is killed leaves its files here.
        is_deepspeed = options.project == "deepspeed"
        on_cpu = DeepSpeedOnCpu(session.run_on_ranks) if is_deepspeed else HuggingFaceOnCpu(Path(scratch))
        arguments = [f"--rootdir={options.tests}", f"--confcutdir={options.tests}", f"--basetemp={scratch}/pytest"]
        arguments += ["-s", "--tb=native", "--assert=plain", "-p", "no:cacheprovider", "-k", options.only]
        pytest.main([*arguments, *map(str, areas)], plugins=[session, on_cpu])
    return session.selection


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("project", choices=PROJECTS)
    parser.add_argument(
        "areas", nargs="*", help=f"default: all. Of deepspeed: {', '.join(PROJECTS['deepspeed'].areas)}"
    )
    parser.add_argument("--only", default="", metavar="EXPRESSION", help="as pytest's -k")
    parser.add_argument("--sample", type=int, default=1, metavar="N", help="cases of each test function; 0 for all")
    parser.add_argument("--side", choices=SIDES, default="both")
    parser.add_argument("--again", action="store_true", help="also run the tests that have a result")
    parser.add_argument("--seconds", type=float, default=120, help="after which ranks count as hung")
    parser.add_argument("--deepspeed", metavar="X.Y.Z", help="default: the installed release, or the stack's")
    parser.add_argument("--stack", metavar="NAME", type=find_stack, help="a stack of patches/stacks.csv")
    parser.add_argument("--tests", type=Path, metavar="FOLDER", help="default: a clone of that version's tag")
    options = parser.parse_args()
    known = PROJECTS[options.project].areas
    if unknown := [area for area in options.areas if area not in known]:
        parser.error(f"{options.project} has no area {', '.join(unknown)}. It has {', '.join(known)}.")
    if options.sample < 0 or options.seconds <= 0:
        parser.error("--sample must be 0 or more, and --seconds more than 0.")
    options.areas = options.areas or list(known)
    return options


def main() -> int:
    options = parse_options()
    use_versions(options)
    # The sides' processes inherit this path. From 8.4 on, pytest does not find DeepSpeed's distributed fixtures.
    put_first_on_path(install_aside(cache_folder() / "libraries" / "-".join(TOOLS), *TOOLS))
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    name, project = options.project, PROJECTS[options.project]
    tests = options.tests or download_tests(name, project.repository, importlib.metadata.version(name))
    options.tests = tests.resolve()
    areas = paths_by_area(project, options.areas, options.tests)
    for side in SIDES[options.side]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            selection = pool.submit(run_side, options, areas, side).result()
    files = [results_file(name, options.tests, side) for side in SIDES["both"]]
    stock, patched = map(read_results, files)
    print(*report_lines(selection, stock, patched), f"\nThe tracebacks are in {files[0].parent}.", sep="\n")
    if not selection.areas:
        raise GradfixError("No test was selected.")
    return 1 if differences(selection, stock, patched) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GradfixError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
