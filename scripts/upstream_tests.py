"""Runs DeepSpeed's own half-precision and ZeRO tests on CPU ranks, without and with the plugin, and lists what differs.

It takes one parametrization of each test, the same in both runs.

example:
  python scripts/upstream_tests.py ../DeepSpeed/tests --deepspeed 0.19.5    # a checkout of the tag v0.19.5
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import multiprocessing
import os
import random
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from maintenance.releases import install_release, use_release

import ds_gradfix
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.ranks import run_ranks

FOLDERS = ("unit/runtime/half_precision", "unit/runtime/zero", "unit/v1/half_precision", "unit/v1/zero")
SECONDS = 60


def reason_to_skip(test: Callable[[], object]) -> str | None:
    """Runs the test on this rank."""
    try:
        test()
    except pytest.skip.Exception as skipped:
        return skipped.msg
    return None


def run_on_ranks(test: Callable[[], object], ranks: int) -> None:
    for reason in filter(None, run_ranks(reason_to_skip, test, ranks=ranks, seconds=SECONDS)):
        pytest.skip(reason)


def launch_on_cpu_ranks(test: Any, ranks: int, *_: Any) -> None:
    """Upstream's own launcher skips a test that has more ranks than the machine has CPU sockets."""
    run_on_ranks(lambda: test.run(**test._fixture_kwargs), ranks)


class Session:
    """A pytest plugin."""

    def __init__(self) -> None:
        self.outcomes: dict[str, tuple[str, str]] = {}  # with the error, if any

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        importlib.import_module("unit.common").DistributedExec._launch_procs = launch_on_cpu_ranks
        by_test = defaultdict(list)
        for item in items:
            by_test[item.nodeid.partition("[")[0]].append(item)
        items[:] = [random.Random(name).choice(its) for name, its in by_test.items()]

    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool:
        """A plain test gets a rank too: a process group that it left here would break every later rank."""
        arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
        run_on_ranks(lambda: pyfuncitem.obj(**arguments), 1)
        return True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.outcomes[report.nodeid] = "not importable", ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            errors = re.findall(r"^(?:[\w.]*(?:Error|Exception|Failed)\b.*|Hung after.*)", report.longreprtext, re.M)
            self.outcomes[report.nodeid] = report.outcome, errors[-1][:120] if errors else ""


def run_tests(options: argparse.Namespace, patched: bool) -> dict[str, tuple[str, str]]:
    use_release(options.deepspeed)
    prepare_cpu()
    from harm.kernels import build_kernel

    for builder in ("CPUAdamBuilder", "FusedAdamBuilder"):
        build_kernel(builder)
    if patched:
        ds_gradfix.apply()
    os.chdir(options.tests)
    folders = [folder for folder in FOLDERS if Path(folder).is_dir()]
    session = Session()
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
    arguments = ["--tb=native", "--continue-on-collection-errors", "-p", "no:cacheprovider", "-k", options.only]
    pytest.main([*arguments, *folders], plugins=[session])
    return session.outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tests", type=Path, help="the folder `tests` of a checkout of DeepSpeed")
    parser.add_argument("--deepspeed", metavar="X.Y.Z", required=True, help="the release that they belong to")
    parser.add_argument("--only", default="", metavar="EXPRESSION", help="as pytest's -k")
    options = parser.parse_args()
    if not (options.tests / "unit" / "common.py").is_file():
        parser.error(f"{options.tests} is not DeepSpeed's folder of tests: it has no unit/common.py.")
    install_release(options.deepspeed)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        stock, patched = pool.map(run_tests, [options] * 2, [False, True])
    for name, outcomes in (("Without the plugin", stock), ("With it", patched)):
        counts = Counter(outcome for outcome, _ in outcomes.values())
        print(f"{name}: {', '.join(f'{count} {outcome}' for outcome, count in counts.most_common())}")
    for test in stock:
        if stock[test][0] != patched[test][0]:
            print(f"{test}\n  without: {' '.join(stock[test])}\n  with:    {' '.join(patched[test])}")
    print("Why tests fail without the plugin:")
    for error, count in Counter(error for outcome, error in stock.values() if outcome == "failed").most_common():
        print(f"{count:5} {error}")


if __name__ == "__main__":
    main()
