"""A pytest plugin that samples another project's tests, runs each on CPU ranks, and stores its result."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import unittest
from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from ds_gradfix.verify.harness.outcome import failed_outcome
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.harness.ranks import RanksFailed, RanksHung, run_ranks

from .isolation import in_own_process_group
from .results import FAILED, HUNG, PASSED, SKIPPED, UpstreamResult, add_result, read_results

STARTS_RANKS = pytest.StashKey[bool]()  # This marks a test that calls `run_on_ranks` itself.
_GROUPS_PER_TEST = 4  # A test and its fixtures can start ranks several times.


@dataclass
class Selection:
    areas: dict[str, str] = field(default_factory=dict)  # the area of each test that was sampled
    cases: dict[str, int] = field(default_factory=dict)  # by area, before sampling
    not_importable: dict[str, str] = field(default_factory=dict)  # by file, the error


class Session:
    def __init__(self, areas: dict[Path, str], results: Path, sample: int, seconds: float, again: bool) -> None:
        self.selection = Selection()
        self._areas, self._results, self._sample, self._seconds = areas, results, sample, seconds
        self._done = {} if again else read_results(results)
        self._result = UpstreamResult(PASSED)
        self._warnings: list[str] = []

    def run_on_ranks(self, test: Callable[[], object], ranks: int) -> None:
        ends = run_ranks(_run_on_this_rank, test, ranks=ranks, seconds=self._seconds)
        self._warnings += [text for _, warnings in ends for text in warnings]
        for reason in (reason for reason, _ in ends if reason is not None):
            pytest.skip(reason)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.selection.not_importable[report.nodeid] = report.longreprtext.strip().rpartition("\n")[2]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        by_function = defaultdict(list)
        for item in items:
            by_function[_function_of(item)].append(item)
        items.clear()
        for cases in by_function.values():
            area = next(area for path, area in self._areas.items() if cases[0].path.is_relative_to(path))
            self.selection.cases[area] = self.selection.cases.get(area, 0) + len(cases)
            # In this order, a larger sample holds the smaller ones.
            cases.sort(key=lambda item: hashlib.sha256(item.nodeid.encode()).digest())
            for item in cases[: self._sample or None]:
                items.append(item)
                self.selection.areas[item.nodeid] = area

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        left: list[Any] = [item for item in session.items if item.nodeid not in self._done]
        for number, item in enumerate(left, 1):
            try:
                result = in_own_process_group(functools.partial(self._run, item), _GROUPS_PER_TEST * self._seconds)
            except TimeoutError as error:
                result = UpstreamResult(HUNG, str(error))
            except EOFError:
                result = UpstreamResult(FAILED, "The test's process died.")
            add_result(self._results, item.nodeid, result)
            print(f"[{number}/{len(left)}] {result.verdict}: {item.nodeid}", file=sys.stderr, flush=True)
        return True

    def _run(self, item: pytest.Function) -> UpstreamResult:
        """A plain test gets a rank too, and with it a process group that needs no port."""
        is_unittest = isinstance(item.instance, unittest.TestCase)
        test = item.instance.debug if is_unittest else item.runtest
        if not item.stash.get(STARTS_RANKS, False):
            vars(item)["runtest"] = functools.partial(self.run_on_ranks, test, 1)
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        return self._result._replace(warnings=sorted(set(self._warnings)), cpu_seconds=sum(os.times()[:4]))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not report.passed and self._result.verdict == PASSED:
            self._result = _result_of(report, call.excinfo.value if call.excinfo else None)
        return report


def _function_of(item: pytest.Function) -> tuple[str, str]:
    """The library `parameterized` makes a method for each case, and keeps the function in `place_as`."""
    function = getattr(item.obj, "place_as", None)
    return item.nodeid.partition("[")[0].rpartition("::")[0], function.__name__ if function else item.originalname


def _run_on_this_rank(test: Callable[[], object]) -> tuple[str | None, list[str]]:
    """The reason to skip the test, if it gives one, and the plugin's warnings."""
    with captured_messages() as warnings:
        try:
            test()
        except (pytest.skip.Exception, unittest.SkipTest) as skipped:
            return str(skipped), warnings
    return None, warnings


def _result_of(report: pytest.TestReport, error: BaseException | None) -> UpstreamResult:
    if report.skipped:
        return UpstreamResult(SKIPPED, getattr(report, "wasxfail", str(error)))
    if isinstance(error, RanksFailed):
        outcome = failed_outcome(error)
        verdict = HUNG if isinstance(error, RanksHung) else FAILED
        return UpstreamResult(verdict, outcome.problems[0].text, outcome.rank_errors, outcome.traceback)
    return UpstreamResult(FAILED, repr(error)[:200], traceback=report.longreprtext)
