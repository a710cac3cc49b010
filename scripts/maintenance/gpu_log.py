"""A pytest plugin for scripts/gpu.py: it logs each outcome at once, leaves out what is logged, and stops in time.

Several processes may share a log. Each test goes to the first that reaches it.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

import pytest

LOG, DEADLINE, MOST = "GPU_RUN_LOG", "GPU_RUN_DEADLINE", "GPU_RUN_MOST"
OUT_OF_TIME = 9  # pytest does not use this exit code.
_WORST_FIRST = ("failed", "skipped", "passed")
_outcomes: list[Any] = []


def read_log(path: Path) -> dict[str, dict[str, str]]:
    """Returns each test's latest entry. A test that began and never ended stays "killed"."""
    entries = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return {entry.pop("test"): entry for entry in entries}


def log(path: Path, test: str, outcome: str, text: str = "") -> None:
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps({"test": test, "outcome": outcome, "text": text}), file=file)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[Any]) -> None:
    done = read_log(Path(os.environ[LOG]))
    items[:] = [item for item in items[: int(os.environ[MOST]) or None] if item.nodeid not in done]


def pytest_runtestloop(session: pytest.Session) -> bool:
    if session.testsfailed:
        raise session.Interrupted("the tests could not be collected")
    path = Path(os.environ[LOG])
    for item in session.items:
        if time.time() > float(os.environ[DEADLINE]):
            pytest.exit("this part's time is up", OUT_OF_TIME)
        if _claim(path.parent, item.nodeid):
            _outcomes.clear()
            log(path, item.nodeid, "killed")
            # The next test is not known yet. Naming the session keeps its fixtures, and with them the ranks.
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=session)
    return True


def _claim(folder: Path, test: str) -> bool:
    try:
        (folder / hashlib.sha256(test.encode()).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def pytest_runtest_logreport(report: Any) -> None:
    _outcomes.append(report)
    if report.when == "teardown":
        worst = min(_outcomes, key=lambda each: _WORST_FIRST.index(each.outcome))
        log(Path(os.environ[LOG]), report.nodeid, worst.outcome, worst.longreprtext[-2000:])
